import pytest

pytest.register_assert_rewrite("support")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Three ranks repeat what two show of torch, and the CUDA emulator and the recipes show little of it."""
    for item in items:
        on_cuda = hasattr(item, "callspec") and item.callspec.params.get("device") == "cuda"
        if on_cuda or any(mark.kwargs.get("reason") == "needs a GPU" for mark in item.iter_markers("skipif")):
            item.add_marker("gpu")
    # The one version that runs Composer's tests in CI leaves out the thorough ones.
    for item in (item for item in items if item.path.parent.name != "composer"):
        parameters = item.callspec.params if hasattr(item, "callspec") else {}
        repeats = parameters.get("ranks") == 3 or getattr(parameters.get("model"), "__name__", "") == "Recurrent"
        if repeats or parameters.get("device") == "emulated" or item.path.parent.name == "recipe":
            item.add_marker("thorough")
