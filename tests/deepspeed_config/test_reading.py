import json
import time

import pytest
from support.deepspeed_configs import ALL_AUTO

from speed_strategy import SpeedStrategy
from speed_strategy.deepspeed_config.reading import MAX_BYTES, MAX_DEPTH, read_config


def test_a_file_as_people_save_it_gives_the_clean_files_result(tmp_path):
    values = ALL_AUTO | {"wandb": {"project": 'данные "[{": \\', "team": "训练"}}
    text = "\n" + json.dumps(values, indent="\t", ensure_ascii=False).replace("1000000000.0", "1e9") + "\n\n"
    path = tmp_path / "my configs é.json"
    path.write_bytes(text.replace("\n", "\r\n").encode("utf-8-sig"))
    assert read_config(path) == (values, str(path))
    assert SpeedStrategy(config=str(path)).config == SpeedStrategy(config=values).config


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b'{\r\n"fp16": {},\r\n"bf16" {}\r\n}', "line 3, column 8: invalid JSON"),
        (b'{\n// ZeRO\n"fp16": {}}', "line 2, column 1: invalid JSON.*no comments"),
        (b'{"a": {"b": 1},\n"b": 2,\n"\\u0061": 3}', "line 3: the key 'a' appears twice"),
        (b'{\n"a": "\xe9"}', "line 2: the config is not UTF-8"),
        ("{}".encode("utf-16"), "line 1: the config is not UTF-8"),
        (b"", "line 1, column 1: invalid JSON"),
        (b"[]", "holds no DeepSpeed config"),
        (b'{"a": ' + b"9" * 10**5 + b"}", "thousands of digits"),
        (b'{"a":\n' + b"[" * MAX_DEPTH + b"]" * MAX_DEPTH + b"}", f"line 2: nested more than {MAX_DEPTH} deep"),
        (b"[" * MAX_BYTES, "line 1: nested more than"),
        (b'["' + b'\\"' * (MAX_BYTES // 2 - 1), "invalid JSON"),
        (b"{}" + b" " * MAX_BYTES, "larger than 1 MiB"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_file_is_refused_quickly_by_name(tmp_path, content, message):
    (tmp_path / "ds.json").write_bytes(content)
    start = time.process_time()
    with pytest.raises(ValueError, match=f"ds.json.*{message}"):
        read_config(tmp_path / "ds.json")
    assert time.process_time() - start < 2


@pytest.mark.parametrize("name", [".", "absent.json"])
def test_a_path_must_be_a_file(tmp_path, name):
    with pytest.raises(ValueError, match="Cannot read the DeepSpeed config at"):
        read_config(tmp_path / name)


def test_a_config_must_be_a_path_or_a_dict():
    with pytest.raises(TypeError, match="path of a DeepSpeed config, or a dict"):
        read_config(3)
