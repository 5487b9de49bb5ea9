"""What a publish would do, and why. Downloads no weights, imports no torch, changes no registry."""

from publisher.planner.decisions import Decision, plan
from publisher.planner.job import Job, Model, Recipes, load_job

__all__ = ["Decision", "Job", "Model", "Recipes", "load_job", "plan"]
