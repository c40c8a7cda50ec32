"""A saved, copied or pickled engine continues exactly as the original does."""

import copy
import pickle
import subprocess
import sys
from pathlib import Path

import msgspec
import numpy as np
import pytest
from saved_engines import BANDITS, LAST_SAVED_STEP, build_engine, predict_all, run_steps

from banditstream import Config, Engine
from banditstream.engine import engine as engine_module
from banditstream.engine import engine_file, image, learner
from banditstream.state import cache, maintenance

LATER_STEPS = range(LAST_SAVED_STEP + 1, LAST_SAVED_STEP + 13)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """The path of a saved engine, and that engine's results for `LATER_STEPS`."""
    engine, path = build_engine(), tmp_path_factory.mktemp("saved") / "model.bin"
    engine.save(path)
    return path, run_steps(engine, LATER_STEPS)


def test_saving_does_not_change_later_results(saved):
    assert run_steps(build_engine(), LATER_STEPS) == saved[1]


def test_a_loaded_engine_continues_exactly(saved):
    path, expected = saved
    assert run_steps(Engine.load(path), LATER_STEPS) == expected
    outcomes = [outcome for step in expected for outcome in step["outcomes"]]
    assert {"observed", "rewarded", "defaulted", "skipped"} <= {o["status"] for o in outcomes}
    assert {"policy", "paused", "holdout"} <= {outcome["source"] for outcome in outcomes}
    assert any(outcome.get("revision") for outcome in outcomes)
    assert any(step["alarms"] for step in expected)


@pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy])
def test_a_copy_is_exact_and_independent(saved, duplicate):
    engine = Engine.load(saved[0])
    assert run_steps(duplicate(engine), LATER_STEPS[:3]) == saved[1][:3]
    assert run_steps(engine, LATER_STEPS[:3]) == saved[1][:3]


def test_a_subprocess_continues_exactly(saved):
    script = (
        "import pickle, sys, saved_engines\n"
        "engine, steps = pickle.load(sys.stdin.buffer)\n"
        "pickle.dump(saved_engines.run_steps(engine, steps), sys.stdout.buffer)"
    )
    process = subprocess.run(
        [sys.executable, "-c", script],
        input=pickle.dumps((Engine.load(saved[0]), LATER_STEPS)),
        cwd=Path(__file__).parents[1],
        capture_output=True,
    )
    assert process.returncode == 0, process.stderr
    assert pickle.loads(process.stdout) == saved[1]


def test_a_save_is_exact_during_scans_and_evictions(monkeypatch, tmp_path):
    monkeypatch.setattr(maintenance, "_SLICE_ELEMENTS", 1500)
    monkeypatch.setattr(learner, "_CATCH_UP_VISITS_PER_SAMPLE", 0)
    monkeypatch.setattr(cache, "CACHE_BYTES", 300_000)
    engine, scanning_count = build_engine(["price"], last_step=2), 0
    for step in range(3, 9):
        engine.advance(step * 60 - 1)
        scanning_count += bool(engine.learners["price"]._maintenance._cursor)
        engine.save(tmp_path / "model.bin")
        assert run_steps(Engine.load(tmp_path / "model.bin"), [step]) == run_steps(engine, [step])
    assert scanning_count and engine.learners["price"].state.cache.groups._free_groups


def test_no_two_arrays_of_an_engine_share_memory():
    """An image would separate them."""
    encoder = image._Encoder()
    encoder.encode(build_engine(last_step=4)._state)
    arrays = [v for v in encoder._visited if isinstance(v, np.ndarray) and v.size]
    assert len(arrays) > 100
    for index, array in enumerate(arrays):
        assert not any(np.shares_memory(array, other) for other in arrays[:index])


def test_a_file_has_no_secret_and_no_uninitialized_memory(tmp_path):
    kafka = {"sasl": "PLAIN", "username": "user", "password": "hunter2!"}
    for size in range(1, 200):  # Leaves the password in freed memory.
        bytearray(b"hunter2!" * size**2)
        np.frombuffer(b"hunter2!" * size, np.uint8).copy()
    engine = Engine(Config.from_dict({"kafka": kafka, "bandits": BANDITS}), seed=0)
    run_steps(engine, range(3))
    engine.save(tmp_path / "model.bin")
    content = engine_file.decode_file((tmp_path / "model.bin").read_bytes(), "model.bin")
    assert b"hunter2!" not in msgspec.msgpack.encode(content)
    assert copy.copy(engine).config == engine.config


def test_another_release_reads_the_records(saved, monkeypatch, caplog):
    exact = Engine.load(saved[0])
    monkeypatch.setattr(engine_module, "compute_source_digest", lambda: b"other")
    restored = Engine.load(saved[0])
    assert "another release" in caplog.text
    now = LAST_SAVED_STEP * 60 + 30
    np.testing.assert_allclose(predict_all(restored, now), predict_all(exact, now), rtol=1e-6)
    assert restored._state.pauses.list_rules() == exact._state.pauses.list_rules() != []
    assert restored.advance(now + 60) == exact.advance(now + 60) != []


def test_a_file_from_other_source_code_still_loads(monkeypatch):
    """The values are those of the engine that was saved. Once released, the file is fixed."""
    monkeypatch.setattr(engine_module, "compute_source_digest", lambda: b"other")
    engine = Engine.load(Path(__file__).with_name("saved-engine.bin"))
    assert engine._state.pauses.list_paused() == [("price", ("2",))]
    np.testing.assert_allclose(
        predict_all(engine, 90), [[[0.8494, 0.4945], [0.1801, 0.3348]]], rtol=0.02
    )
    outcomes = engine.advance(400)
    assert (len(outcomes), sum(outcome.reward for outcome in outcomes)) == (120, 0)


@pytest.mark.parametrize(
    ("corrupt", "message"),
    [
        (lambda data: b"", "truncated"),
        (lambda data: data[:20], "truncated"),
        (lambda data: data[:-1], "truncated: it has .* of .* bytes"),
        (lambda data: data[:500] + bytes([data[500] ^ 1]) + data[501:], "corrupt"),
        (lambda data: data + b"\n", "corrupt"),
        (lambda data: data[:19] + b"\2" + data[20:], "format 2.*upgrade"),
        (lambda data: pickle.dumps([1, 2]), "not written by `Engine.save`"),
    ],
)
def test_a_bad_file_is_refused(saved, tmp_path, corrupt, message):
    (path := tmp_path / "bad.bin").write_bytes(corrupt(saved[0].read_bytes()))
    with pytest.raises(ValueError, match=rf"bad\.bin .*{message}"):
        Engine.load(path)


def test_a_failed_save_keeps_the_earlier_file(tmp_path, monkeypatch):
    def fail_fsync(descriptor):
        raise OSError(28, "No space left on device")

    (path := tmp_path / "model.bin").write_bytes(b"earlier")
    monkeypatch.setattr(engine_file.os, "fsync", fail_fsync)
    with pytest.raises(OSError, match=r"No space.*model\.bin"):
        Engine(Config.from_dict({"bandits": BANDITS})).save(path)
    assert (list(tmp_path.iterdir()), path.read_bytes()) == ([path], b"earlier")


def test_an_image_holds_only_the_engines_classes():
    with pytest.raises(TypeError, match="cannot hold a pathlib"):
        image.encode_image([Path()])
    with pytest.raises(TypeError, match="cannot hold a pathlib"):
        image.decode_image(msgspec.msgpack.encode(["object", f"{image.__name__}:Path", []]), None)
