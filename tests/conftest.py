import pytest

pytest.register_assert_rewrite("support")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Three ranks repeat what two show of torch, and the CUDA emulator shows nothing of it."""
    for item in items:
        parameters = item.callspec.params if hasattr(item, "callspec") else {}
        if parameters.get("ranks") == 3 or parameters.get("device") == "emulated":
            item.add_marker("thorough")
