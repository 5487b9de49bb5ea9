"""The table of schedulers is held against diffusers itself."""

import inspect

import diffusers
import pytest
import torch

from publisher import schedulers
from publisher.recipe.vocabulary import scheduler_name
from publisher.runtime.scheduling import make_scheduler, trial_run
from publisher.schedulers import CLASSES, SCHEDULERS, SchedulerError, changed

BETAS = {"beta_start": 0.00085, "beta_end": 0.012, "beta_schedule": "scaled_linear"}
EULER = {"_class_name": "EulerDiscreteScheduler", **BETAS}
ZERO_SNR = EULER | {
    "prediction_type": "v_prediction",
    "rescale_betas_zero_snr": True,
    "timestep_spacing": "trailing",
}
EDM = {"_class_name": "EDMDPMSolverMultistepScheduler", "sigma_max": 120.0, "sigma_data": 1.0}
FLOW = {"_class_name": schedulers.FLOW_CLASS, "shift": 3.0, "use_dynamic_shifting": True}
SOURCES = {
    "v-prediction": EULER | {"prediction_type": "v_prediction"},
    "sample": EULER | {"prediction_type": "sample"},
    "zero SNR": ZERO_SNR,
    "DEIS's solver": {
        "_class_name": "DEISMultistepScheduler",
        **BETAS,
        "algorithm_type": "deis",
        "solver_type": "logrho",
    },
    "LCM's defaults": {"_class_name": "LCMScheduler"},
    "PNDM's defaults": {"_class_name": "PNDMScheduler"},
    "trained betas": EULER | {"trained_betas": torch.linspace(0.001, 0.01, 1000).tolist()},
    "EDM": EDM,
}


@pytest.mark.parametrize("class_name", [name for name in CLASSES if name != schedulers.FLOW_CLASS])
def test_the_table_says_what_each_class_takes(class_name):
    kind, parameters = (
        CLASSES[class_name],
        inspect.signature(getattr(diffusers, class_name).__init__).parameters,
    )
    assert kind.betas == ({name: parameters[name].default for name in BETAS if name in parameters} or None)
    assert {kind.sigmas} == {flag in parameters for flag in schedulers.SIGMA_FLAGS.values()}
    assert kind.zero_snr == ("rescale_betas_zero_snr" in parameters)
    assert {field: values[0] for field, values in kind.solvers.items()}.items() <= {
        name: parameter.default for name, parameter in parameters.items()
    }.items()

    def timesteps(spacing):
        scheduler = make_scheduler({"_class_name": class_name, "timestep_spacing": spacing})
        scheduler.set_timesteps(4)
        return scheduler.timesteps.tolist()

    assert kind.spacing == (timesteps("leading") != timesteps("trailing"))
    try:
        trial_run(make_scheduler({"_class_name": class_name, "prediction_type": "sample"}), 5)
    except SchedulerError:
        assert not kind.predicts_sample
    else:
        assert kind.predicts_sample


@pytest.mark.parametrize("source", SOURCES)
def test_a_change_keeps_the_noise_schedule_or_is_refused(source):
    before, refused = make_scheduler(SOURCES[source]), set()
    for name in SCHEDULERS:
        try:
            config = changed(SOURCES[source], name)
        except SchedulerError:
            refused.add(name)
            continue
        after = make_scheduler(config)
        assert schedulers.name_of(config).removesuffix("-karras") == name
        assert after.config.prediction_type == before.config.prediction_type
        assert not after.config.get("clip_sample")
        if source == "EDM":
            assert (after.config.sigma_max, after.config.sigma_data) == (120, 1) and "EDM" in type(
                after
            ).__name__
        else:
            assert torch.equal(after.betas, before.betas), name
        trial_run(after, 20)
    assert bool(refused) == (source in ("sample", "zero SNR", "EDM")) and len(refused) < len(SCHEDULERS)


@pytest.mark.parametrize(
    ("given", "class_name", "options"),
    [
        ("DPM++ 2M Karras", "DPMSolverMultistep", {"use_karras_sigmas": True}),
        (
            "DPM++ 2M SDE Karras",
            "DPMSolverMultistep",
            {"algorithm_type": "sde-dpmsolver++", "use_karras_sigmas": True},
        ),
        (
            "dpmpp_3m_sde exponential",
            "DPMSolverMultistep",
            {"algorithm_type": "sde-dpmsolver++", "solver_order": 3, "use_exponential_sigmas": True},
        ),
        ("DPM++ SDE", "DPMSolverSinglestep", {"algorithm_type": "sde-dpmsolver++"}),
        ("LMS Karras", "LMSDiscrete", {"use_karras_sigmas": True}),
        ("DPM2 a Karras", "KDPM2AncestralDiscrete", {"use_karras_sigmas": True}),
        ("uni_pc", "UniPCMultistep", {}),
        ("EulerDiscreteScheduler", "EulerDiscrete", {}),
    ],
)
def test_the_names_that_model_authors_use(given, class_name, options):
    expected = getattr(diffusers, f"{class_name}Scheduler")(**BETAS, **options)
    assert torch.equal(
        trial_run(make_scheduler(changed(EULER, scheduler_name(given))), 12), trial_run(expected, 12)
    )


def test_sigmas_outlive_a_change_where_they_can_and_a_solver_does_not():
    config = changed(EULER, "dpm++-2m-sde-karras")
    names = [schedulers.name_of(changed(config, name)) for name in ("dpm++", "euler", "euler-a", "lms-beta")]
    assert names == ["dpm++-karras", "euler-karras", "euler-a", "lms-beta"]


@pytest.mark.parametrize(
    ("config", "name", "settings", "message"),
    [
        (EULER, "euler-a", {"sigmas": "karras"}, "euler-a has no karras sigmas"),
        (EULER, "lcm", {"spacing": "leading"}, "has no leading spacing"),
        (EULER, "dpm++-karras", {"sigmas": "beta"}, "has karras sigmas, not beta"),
        (EDM, None, {"sigmas": "beta"}, "karras or exponential"),
        (EDM, "ddim", {}, r"EDM noise schedule.*Choose from: dpm\+\+, dpm\+\+-2m-sde, euler\."),
        (FLOW, "dpm++", {}, r"flow matching.*Choose from: euler\."),
        (FLOW, None, {"spacing": "leading"}, "has no leading spacing"),
        (ZERO_SNR, "heun", {}, "zero terminal SNR"),
        (EULER | {"timestep_type": "continuous"}, "ddim", {}, "continuous timesteps"),
    ],
)
def test_a_setting_is_never_ignored(config, name, settings, message):
    with pytest.raises(SchedulerError, match=message):
        changed(config, name, **settings)


@pytest.mark.parametrize("sigmas", schedulers.SIGMA_FLAGS)
def test_flow_matching_keeps_its_shift_with_other_sigmas(sigmas):
    config = changed(FLOW, "euler", spacing="trailing", sigmas=sigmas)
    expected = diffusers.FlowMatchEulerDiscreteScheduler(
        shift=3.0, use_dynamic_shifting=True, **{f"use_{sigmas}_sigmas": True}
    )
    assert schedulers.name_of(config) == f"euler-{sigmas}"
    assert torch.equal(trial_run(make_scheduler(config), 6), trial_run(expected, 6))
    assert not torch.equal(trial_run(make_scheduler(FLOW), 6), trial_run(expected, 6))


def test_a_number_of_steps_that_fails_is_found_beforehand():
    scheduler = diffusers.PNDMScheduler()
    trial_run(scheduler, 4)
    with pytest.raises(SchedulerError, match="cannot take 3 steps"):
        trial_run(scheduler, 3)


@pytest.mark.parametrize(
    ("spelling", "name"),
    [
        ("k_lms", "lms"),
        ("k_euler_a", "euler-a"),
        ("dpmpp_2m_sde_gpu", "dpm++-2m-sde"),
        ("DPM++ 2S a Karras", "dpm++-sde-karras"),
    ],
)
def test_the_web_uis_aliases(spelling, name):
    assert scheduler_name(spelling) == name
