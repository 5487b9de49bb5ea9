"""The schedulers and settings of the models that were trained by flow matching."""

import pytest

from publisher.errors import SourceError
from publisher.recipe.spec import Sampling
from publisher.schedulers import FLOW_CLASS
from tests.sources.support import copy_of, edit_json, opened, scheduler_of


@pytest.fixture
def changed(tiny, tmp_path):
    """A copy of a tiny pipeline whose scheduler has another class or other fields."""

    def changed(family, class_name=FLOW_CLASS, **fields):
        source = copy_of(tiny(family), tmp_path)
        edit_json(source / "model_index.json", scheduler=["diffusers", class_name])
        edit_json(source / "scheduler/scheduler_config.json", _class_name=class_name, **fields)
        return source

    return changed


def test_the_recipe_comes_before_the_card(tiny):
    checkpoint = opened(tiny("sd35-medium"), scheduler="euler-beta", sampling=Sampling(steps=12))
    assert (checkpoint.sampling.steps, checkpoint.sampling.guidance) == (12, 4.5)
    assert {"shift": 3.0, "use_beta_sigmas": True}.items() <= scheduler_of(checkpoint).items()


def test_a_z_image_with_another_shift_is_not_taken_for_turbo(changed):
    checkpoint = opened(changed("z-image-turbo", shift=6.0))
    assert checkpoint.sampling == Sampling()
    assert any("does not get the steps and guidance of Z-Image Turbo" in note for note in checkpoint.notes)


def test_noise_that_no_seed_controls_is_turned_off(changed):
    checkpoint = opened(changed("flux1-dev", stochastic_sampling=True))
    assert scheduler_of(checkpoint)["stochastic_sampling"] is False
    assert any("stochastic_sampling" in note for note in checkpoint.notes)


def test_another_scheduler_for_flow_matching_needs_the_recipe_to_name_euler(changed):
    source = changed("sd35-medium", "FlowMatchHeunDiscreteScheduler")
    with pytest.raises(SourceError, match="Set `scheduler: euler`"):
        opened(source)
    config = scheduler_of(opened(source, scheduler="euler"))
    assert (config["_class_name"], config["shift"]) == (FLOW_CLASS, 3)


@pytest.mark.parametrize(
    ("family", "fields", "message"),
    [
        ("sd15", {}, "is for flow matching, and cannot sample Stable Diffusion 1.5"),
        ("flux1-dev", {"class_name": "EulerDiscreteScheduler"}, "cannot sample FLUX.1 dev"),
        ("flux1-dev", {"shift": "3"}, "wrong shift"),
        ("flux1-dev", {"invert_sigmas": True}, "wrong invert_sigmas"),
        ("flux1-dev", {"max_image_seq_len": 256}, "wrong base_image_seq_len"),
    ],
)
def test_a_scheduler_that_cannot_sample_the_model_is_refused(changed, family, fields, message):
    with pytest.raises(SourceError, match=message):
        opened(changed(family, **fields))


def test_a_recipe_cannot_give_it_a_unets_scheduler(tiny):
    with pytest.raises(SourceError, match=r"flow matching.*Choose from: euler"):
        opened(tiny("flux1-dev"), scheduler="euler-a")
