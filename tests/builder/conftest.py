import functools

import pytest

from tests.builder.exports import export_pipeline, in_optimum


@pytest.fixture(scope="session")
def exported(tiny, tmp_path_factory):
    """The tiny SD1.5 as diffusers once exported it. Copy it to change it."""
    return export_pipeline(tiny("sd15"), tmp_path_factory.mktemp("export") / "sd15")


@pytest.fixture(scope="session")
def exported_by_optimum(tiny, tmp_path_factory):
    @functools.cache
    def folder_of(family):
        folder = tmp_path_factory.mktemp("optimum") / family
        in_optimum(
            "from optimum.exporters.onnx import main_export\n"
            "main_export(*sys.argv[1:], task='text-to-image', do_validation=False)",
            tiny(family),
            folder,
        )
        return folder

    return folder_of
