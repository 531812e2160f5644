"""A single file whose values are damaged, which torch.load would take as they are."""

import functools
import http.server
import pickle
import shutil
import threading
import zipfile
from pathlib import Path

import fsspec
import pytest
import torch
from lightning.pytorch.plugins import AsyncCheckpointIO
from support import weaving
from support.fitting import Task, fit, speed, stage_3
from support.live_ranks import on_live_ranks
from support.ranks import rank
from support.recipes import recipe_file, speed_run  # noqa: F401
from support.saving import assert_identical, contents, damage, write

from speed_strategy import CheckpointError
from speed_strategy.checkpoint import storage
from speed_strategy.checkpoint.integrity import NO_TENSORS, WHOLE, Part, part_of, require_intact
from speed_strategy.checkpoint.location import Location
from speed_strategy.cli.main import main

DEEPSPEED = Path(__file__).parent / "fixtures" / "deepspeed"


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """The first and the last tensor of a file fall to different ranks."""
    folder = tmp_path_factory.mktemp("saved")
    write(folder / "intact.ckpt", Task(), speed())
    for name, index in ("first", 0), ("last", -1):
        damage(shutil.copy(folder / "intact.ckpt", folder / f"{name}.ckpt"), index)
    return folder


def refused(name):
    return pytest.raises(CheckpointError, match=f"{name}.* is damaged")


@pytest.mark.parametrize("name", ["first.ckpt", "last.ckpt"])
@pytest.mark.parametrize(("strategy", "plugins"), [(speed, []), (stage_3, []), (speed, [AsyncCheckpointIO])])
def test_the_trainer_refuses_it_on_all_ranks(saved, name, strategy, plugins):
    def run():
        with refused(name):
            fit(Task(), strategy(), saved / name, plugins=[plugin() for plugin in plugins])

    on_live_ranks(2, run)


@pytest.mark.parametrize("name", ["first.ckpt", "last.ckpt"])
def test_one_hosts_bad_copy_is_refused_on_all_ranks(saved, name):
    def run():
        with refused(name):
            fit(Task(), speed(), saved / ("intact.ckpt", name)[rank()])

    on_live_ranks(2, run)


@pytest.mark.parametrize("mode", weaving.MAIN_MODES)
def test_fabric_refuses_it_on_all_ranks(saved, mode):
    def run():
        fabric = weaving.launched(weaving.speed(mode))
        model, _ = weaving.set_up(fabric)
        fabric.strategy.save_checkpoint("raw.pt", model.state_dict())
        if rank() == 0:
            damage("raw.pt", -1)
        fabric.barrier()
        with refused("first.ckpt"):
            fabric.load(saved / "first.ckpt")
        with refused("raw.pt"):
            fabric.load_raw("raw.pt", model)
        fabric.strategy.teardown()

    on_live_ranks(2, run)


@pytest.mark.parametrize("readers", [1, 2, 3, 64])
def test_each_tensor_is_checked_by_exactly_one_reader(tmp_path, readers):
    def objects(part):
        try:
            require_intact(Location.of(tmp_path / "file"), part)
        except CheckpointError:
            return True
        return False

    sizes, finders = [5000, 10, 3000, 3000, 1, 4000], set()
    for index in range(len(sizes)):
        torch.save([torch.ones(size) for size in sizes], tmp_path / "file")
        damage(tmp_path / "file", index)
        (finder,) = (reader for reader in range(readers) if objects(Part(reader, readers)))
        finders.add(finder)
        assert not objects(NO_TENSORS)
    assert len(finders) >= min(readers, 4)


def test_only_ranks_that_see_the_same_file_divide_it(saved):
    def gather(mine):
        return [mine, (mine[0], "another host's copy"), mine]

    assert part_of(saved / "intact.ckpt", 2, gather) == Part(1, 2)
    assert part_of(saved / "intact.ckpt", 0, lambda mine: [mine]) == WHOLE


def test_a_file_in_a_store_is_refused(saved):
    store = fsspec.filesystem("memory")
    store.pipe("/checksums/last.ckpt", (saved / "last.ckpt").read_bytes())
    try:
        with refused("memory://.*last.ckpt"):
            fit(Task(), speed(), "memory://checksums/last.ckpt")
    finally:
        store.rm("/checksums", recursive=True)


def test_a_download_is_refused(saved, tmp_path, monkeypatch):
    monkeypatch.setenv("TORCH_HOME", str(tmp_path))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=saved)
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        url, fabric = f"http://127.0.0.1:{server.server_port}", weaving.launched("speed")
        try:
            assert fabric.load(f"{url}/intact.ckpt")["global_step"] == 3
            with refused(f"{url}/first.ckpt"):
                fabric.load(f"{url}/first.ckpt")
            with refused(f"{url}/last.ckpt"):
                fit(Task(), speed(), f"{url}/last.ckpt")
        finally:
            server.shutdown()


@pytest.mark.parametrize(
    "command",
    [
        "run tiny.yaml resume=runs/tiny-001 trainer.max_steps=6",
        "run tiny.yaml resume=runs/tiny-001 trainer.max_steps=6 trainer.strategy=ddp",
        "export runs/tiny-001 out.ckpt",
        "export runs/tiny-001 out.safetensors",
        "export runs/tiny-001 out",
        "generate runs/tiny-001",
    ],
)
def test_the_commands_refuse_it(speed_run, capsys, command):  # noqa: F811
    assert speed_run("trainer.max_steps=1", "sample.max_new_tokens=0")[0] == 0
    damage("runs/tiny-001/last.ckpt", 0)
    assert main(command.split()) == 2
    assert "tiny-001/last.ckpt is damaged" in capsys.readouterr().err
    assert not list(Path().glob("out*"))


def test_an_import_from_deepspeed_refuses_it(tmp_path, capsys):
    theirs = shutil.copytree(DEEPSPEED / "stage-1", tmp_path / "theirs")
    damage(shard := max(theirs.rglob("*optim_states.pt")), 0)
    assert main(["import-deepspeed", str(theirs), str(tmp_path / "out.ckpt")]) == 2
    assert f"{shard.name} is damaged" in capsys.readouterr().err
    assert not list(tmp_path.glob("out*"))


def save_without_crcs(checkpoint, path):
    torch.serialization.set_crc32_options(False)
    try:
        torch.save(checkpoint, path)
    finally:
        torch.serialization.set_crc32_options(True)


def test_files_without_checksums_open(saved, tmp_path):
    checkpoint = contents(saved / "intact.ckpt")
    save_without_crcs(checkpoint, tmp_path / "without.ckpt")
    assert main(["export", str(tmp_path / "without.ckpt"), str(tmp_path / "exported.ckpt")]) == 0
    expected = fit(Task(), speed(), saved / "intact.ckpt", max_steps=4).state_dict()
    for name in "without.ckpt", "exported.ckpt":
        assert_identical(fit(Task(), speed(), tmp_path / name, max_steps=4).state_dict(), expected)


def test_torchs_legacy_format_opens_whenever_torch_opens_it(tmp_path):
    checkpoint, path = {"weight": torch.arange(4)}, tmp_path / "old.ckpt"
    torch.save(checkpoint, path, _use_new_zipfile_serialization=False)
    assert_identical(storage.load(Location.of(path), weights_only=False), checkpoint)
    try:
        torch.load(path, weights_only=True)
    except pickle.UnpicklingError:
        with pytest.raises(pickle.UnpicklingError, match="is in torch's legacy format"):
            storage.load(Location.of(path), weights_only=True)
    else:
        assert_identical(storage.load(Location.of(path), weights_only=True), checkpoint)
    path.write_bytes(b"no checkpoint")
    with pytest.raises(CheckpointError, match="is damaged"):
        storage.load(Location.of(path), weights_only=True)


def test_a_damaged_header_is_refused_even_without_checksums(tmp_path):
    save_without_crcs({"weight": torch.ones(99)}, path := tmp_path / "file")
    with zipfile.ZipFile(path) as archive, path.open("r+b") as file:
        file.seek(archive.getinfo("file/data/0").header_offset)
        file.write(bytes(30))
    with refused("file"):
        contents(path)
