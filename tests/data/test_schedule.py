import json
import random
from pathlib import Path

import numpy as np
import pytest

from speed_strategy.data.schedule import Schedule

# What DeepSpeed 0.20.3 gave for these configurations.
TABLES = json.loads((Path(__file__).parent / "fixtures" / "schedules.json").read_text())


def translated(config):
    options = config["schedule_config"]
    if config["schedule_type"] == "fixed_discrete":
        return Schedule(values=options["difficulty"], until=options["max_step"])
    return Schedule(
        start=config["min_difficulty"],
        end=config["max_difficulty"],
        steps=options["total_curriculum_step"],
        multiple_of=options["difficulty_step"],
        root=options.get("root_degree"),
    )


@pytest.mark.parametrize("name", TABLES["curriculum"])
def test_values_are_deepspeeds(name):
    table = TABLES["curriculum"][name]
    assert list(map(translated(table["config"]), TABLES["steps"])) == table["difficulty"]


@pytest.mark.parametrize("name", TABLES["random_ltd"])
def test_kept_tokens_are_deepspeeds_except_below_the_minimum(name):
    table = TABLES["random_ltd"][name]
    config = table["config"]["random_ltd_schedule"]
    unit, least = config["schedule_config"]["seq_per_step"], config["min_value"]
    steps = config["schedule_config"]["require_steps"]
    schedule = Schedule(start=least, end=config["max_value"], steps=steps, multiple_of=unit)
    expected = [kept if kept >= least else unit for kept in table["kept_tokens"]]
    assert list(map(schedule, TABLES["steps"])) == expected


def test_any_ramp_rises_within_its_ends_and_arrives():
    pick = random.Random(0)
    for _ in range(300):
        start, steps, unit = pick.randint(-20, 50), pick.randint(1, 40), pick.choice([1, 3, 8, 64])
        end = start + pick.randint(0, 200)
        schedule = Schedule(start=start, end=end, steps=steps, multiple_of=unit, root=pick.choice([None, 0.5, 2, 3]))
        values = [schedule(step) for step in [*range(1, 2 * steps), 10**9]]
        assert values == sorted(values) and start <= values[0] and values[-1] == end
        assert all(type(value) is int and (value % unit == 0 or value == end) for value in values)


def test_a_ramp_between_floats_is_not_rounded():
    assert [Schedule(start=1.0, end=2.0, steps=4)(step) for step in (1, 2, 4, 9)] == [1.25, 1.5, 2.0, 2.0]


@pytest.mark.parametrize(("start", "expected"), [(4, 5), (4.0, 5.2)])
def test_lightning_clis_parser_keeps_a_ramps_rounding(start, expected):
    parser = pytest.importorskip("jsonargparse").ArgumentParser()
    parser.add_argument("--schedule", type=Schedule)
    parsed = parser.parse_object({"schedule": {"start": start, "end": 16, "steps": 10}})
    assert Schedule(**parsed.schedule.as_dict())(1) == pytest.approx(expected)


def test_a_steep_ramp_does_not_overflow():
    assert Schedule(start=1, end=9, steps=2, root=0.001)(10**6) == 9


def test_a_mapping_or_a_function_stands_for_a_schedule():
    assert Schedule.of({"values": [1, 2], "until": [3]}) == Schedule(values=(1, 2), until=(3,))
    value = Schedule.of(lambda step: np.float32(step / 2))(3)
    assert type(value) is float and value == 1.5


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "given nothing"),
        ({"start": 1, "end": 2}, "given end, start.*a ramp takes start, end, steps"),
        ({"start": 1, "end": 2, "steps": 3, "values": [1]}, "Choose one kind"),
        ({"start": 1, "end": 2, "step": 3}, "Did you mean 'steps'"),
        ({"start": 3, "end": 2, "steps": 3}, "start=3 is above end=2"),
        ({"start": "1", "end": 2, "steps": 3}, "start must be a number"),
        ({"start": 1, "end": float("nan"), "steps": 3}, "end must be finite"),
        ({"start": 1, "end": 2, "steps": 0}, "steps must be at least 1"),
        ({"start": 1, "end": 2, "steps": 2.5}, "steps must be a whole number"),
        ({"start": 1, "end": 2, "steps": 3, "multiple_of": 0}, "multiple_of must be at least 1"),
        ({"start": 1, "end": 2, "steps": 3, "root": 0}, "root must be above 0"),
        ({"values": [1, 2], "until": [3, 4]}, "2 values and 2 steps"),
        ({"values": [], "until": []}, "0 values"),
        ({"values": 4, "until": []}, "values must be a list"),
        ({"values": [1, 2, 3], "until": [4, 4]}, "until must rise"),
        ({"function": "f"}, "must be callable"),
        ({"function": lambda step: float("nan")}, "value at step 1 must be finite"),
        ({"function": lambda step: None}, "value at step 1 must be a number"),
        (8, "Expected a Schedule"),
    ],
)
def test_a_bad_schedule_says_what_is_wrong(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        Schedule.of(options)(1)
