"""Random histories of a run's folder, checked against a model: `python -m tests.faults.histories`.

Each step saves, restarts, goes back, copies, deletes, prunes or lets TensorFlow's manager save,
with a fault in one of its storage calls. Half of the managers save incrementally.
After it, nothing that the model keeps may be gone, and the run
must resume what the model says. The model shares no code with tffs.
"""

import argparse
import collections
import contextlib
import itertools
import logging
import os
import random
import sys
import tempfile
import time
import uuid
from dataclasses import dataclass, replace
from pathlib import Path
from unittest import mock

import numpy as np
from click.testing import CliRunner

from tests.faults.injection import MODES, Countdown, Watched
from tests.support.servers import s3
from tffs import checkpoint, errors, gfile
from tffs.checkpoint.training import state_file
from tffs.cli import cli

HOUR = 3600
_FLAGS = {
    "max_to_keep": "--keep",
    "keep_every_n_steps": "--keep-every-steps",
    "keep_every_n_hours": "--keep-every-hours",
    "keep_best": "--keep-best",
    "best_metric": "--metric",
    "best_mode": "--mode",
}


@dataclass(frozen=True)
class Saved:
    """The model's checkpoint. A folder is a dict of these by step."""

    version: int
    time: float
    loss: float | None = None
    rules: dict | None = None
    """None if TensorFlow saved it."""
    is_aside: bool = False
    was_rolled_back: bool = False
    is_preserved: bool = False
    may_linger: bool = False
    """TensorFlow or a fault has put it in doubt, so it may stay without a rule."""


def table_of(version):
    """A tensor that is large enough to be reused, and changes in every fourth version."""
    return np.append(np.zeros(1 << 13, np.int64), version // 4)


def version_in(prefix):
    tree = checkpoint.load_tree(prefix)
    version = int(tree["layer"]["w"])
    assert "table" not in tree or np.array_equal(tree["table"], table_of(version))
    return version


def line_of(folder):
    return sorted(step for step, saved in folder.items() if not saved.is_aside)


def rolled_back(folder, target):
    later = {
        step: replace(saved, is_aside=True, was_rolled_back=True)
        for step, saved in folder.items()
        if step > target
    }
    return folder | later | {target: replace(folder[target], is_aside=False, was_rolled_back=False)}


def lasting(folder, rules):
    """The steps that are milestones or best."""
    line, kept = line_of(folder), set()
    if every := rules.get("keep_every_n_steps"):
        kept |= {step for step in line if step % every == 0}
    # When TensorFlow saved one, tffs knows the time only roughly.
    if rules.get("keep_every_n_hours") and all(folder[step].rules is not None for step in line):
        last = -np.inf
        for step in line:
            if abs(folder[step].time - last) >= rules["keep_every_n_hours"] * HOUR:
                kept.add(step)
                last = folder[step].time
    scored = [step for step in line if folder[step].loss is not None]
    scored.sort(key=lambda step: folder[step].loss, reverse=rules.get("best_mode") == "max")
    return kept | set(scored[: rules.get("keep_best", 0)])


def kept_by(folder, rules):
    line = line_of(folder)
    if not rules or ("keep_best" in rules and all(folder[step].loss is None for step in line)):
        return set(folder)
    always = {step for step, saved in folder.items() if saved.is_aside or saved.is_preserved}
    return always | set(line[-rules.get("max_to_keep", 1) :]) | lasting(folder, rules)


class Machine:
    def __init__(self, tf, directory, watched, seed):
        self.tf, self.directory, self.watched = tf, directory, watched
        self.draw, self.versions = random.Random(seed), itertools.count(1)
        self.now = self.latest_time = time.time()
        self.folder, self.log, self.counts = {}, [], collections.Counter()
        self.may_lag = False  # The state file, after a save that was cut short.
        self.last_named = None  # What that file named when the whole line had been deleted.
        self.url = watched.url(directory)
        self.new_manager()

    def step(self):
        self.now += self.draw.choice([1, 60, 1200, 1200, 2500, -120, -2 * HOUR, 50 * HOUR])
        self.latest_time = max(self.latest_time, self.now)
        weights = {self.save: 10, self.restart: 2}
        if self.folder:
            weights |= {self.restore: 2, self.rollback: 1, self.rm: 1.5, self.prune: 1.5}
            weights[self.copy] = 1
        if self.tf and (line_of(self.folder) or not self.folder):
            weights[self.tensorflow] = 1
        action = self.draw.choices(list(weights), list(weights.values()))[0]
        self.log.append(f"\n{self.now % 10**7:.0f} {action.__name__}")
        self.counts[action.__name__] += 1
        action()

    def new_manager(self):
        self.rules, self.restored = self.draw_rules(), None
        options = self.rules | {"incremental": self.draw.random() < 0.5}
        self.manager = checkpoint.CheckpointManager(self.url, **options)
        self.log.append(options)

    def draw_rules(self):
        draw = self.draw
        best = {"best_metric": "loss", "best_mode": draw.choice(["min", "max"])}
        options = [
            {"max_to_keep": draw.randint(1, 4)},
            {"keep_every_n_steps": draw.choice([5, 7])},
            {"keep_every_n_hours": 1},
            {"keep_best": draw.randint(1, 2), **best},
        ]
        chosen = [
            rule
            for rule, odds in zip(options, (8, 3, 2, 4), strict=True)
            if draw.random() * 10 < odds
        ]
        return dict(collections.ChainMap(*chosen))

    def save(self):
        line, draw = line_of(self.folder), self.draw
        start = self.restored if self.restored is not None else max(line, default=0)
        step = max(0, start + draw.choice([-2, 0, 1, 1, 1, 1, 2, 2, 3, 5]))
        saved = Saved(next(self.versions), self.now, draw.random(), self.rules)
        saved = replace(saved, loss=None) if draw.random() < 0.1 else saved
        tensors = {"layer": {"w": np.float32(saved.version)}, "table": table_of(saved.version)}
        metrics = None if saved.loss is None else {"loss": saved.loss}
        calls = [
            lambda: self.manager.save(step, tensors, metrics=metrics),
            lambda: (self.manager.save_async(step, tensors, metrics=metrics), self.manager.wait()),
        ]
        call, stages = draw.choice(calls), [self.folder]
        self.log.append(step)
        if step < max(line, default=0):
            is_barred = step == self.restored and self.is_doomed(step)
            if is_barred or self.restored not in self.folder or step < self.restored:
                self.counts["refusal"] += 1
                with _raises(errors.FailedPreconditionError, errors.NotFoundError):
                    call()
                return self.check(stages, set(self.folder))
            self.counts["implicit rollback"] += 1
            stages.append(rolled_back(self.folder, self.restored))
        if step not in line_of(stages[-1]):  # It may be whole, and not yet part of the run.
            stages.append(stages[-1] | {step: replace(saved, is_aside=True)})
        stages.append(stages[-1] | {step: saved})
        has_returned = self.attempt(call, 80)
        self.restored, self.may_lag = None, not has_returned
        self.check(stages, kept_by(stages[-1], saved.rules), has_returned, step, saved.rules)

    def restart(self):
        self.new_manager()
        if (self.folder and not line_of(self.folder)) or self.is_in_doubt():
            with _raises(errors.FailedPreconditionError):
                self.manager.restore()
            return
        restored = self.manager.restore()
        expected = self.folder[line_of(self.folder)[-1]].version if self.folder else None
        assert (restored and restored["layer"]["w"]) == expected
        self.may_lag = checkpoint.get_checkpoint_state(self.directory) is None
        self.check([self.folder], set(self.folder))

    def is_doomed(self, step):
        """Whether a deletion was begun that a store may still carry out."""
        state = state_file.read_folder_state(self.directory, strict=False)
        return "://" in self.directory and f"ckpt-{step}" in state.deleting | state.called_off

    def is_in_doubt(self):
        """Without a state file, a clock that went back looks just like a rollback."""
        times = [self.folder[step].time for step in line_of(self.folder)]
        is_ordered = not times or times[-1] == max(times)
        return not is_ordered and checkpoint.get_checkpoint_state(self.directory) is None

    def restore(self):
        step = self.draw.choice(sorted(self.folder))
        self.log.append(step)
        assert self.manager.restore(step)["layer"]["w"] == self.folder[step].version
        self.restored = None if [step] == line_of(self.folder)[-1:] else step

    def rollback(self):
        step = self.draw.choice(sorted(self.folder))
        self.log.append(step)
        if self.is_doomed(step):
            with _raises(errors.FailedPreconditionError):
                self.manager.rollback(step)
            return self.check([self.folder], set(self.folder))
        has_returned = self.attempt(lambda: self.manager.rollback(step), 40)
        self.restored, self.may_lag = None, self.may_lag and not has_returned
        self.check([self.folder, rolled_back(self.folder, step)], set(self.folder), has_returned)

    def rm(self):
        step = self.draw.choice([*self.folder, *line_of(self.folder)[-1:] * 3])
        self.log.append(step)
        aside = self.folder | {step: replace(self.folder[step], is_aside=True)}
        gone = {other: saved for other, saved in self.folder.items() if other != step}
        has_returned = self.attempt(lambda: _command("rm", f"{self.url}/ckpt-{step}"), 50)
        self.check([self.folder, aside, gone], set(gone), has_returned, step)

    def copy(self):
        """A copy is whole or absent, and deleting it takes nothing from the run."""
        step, target = self.draw.choice(sorted(self.folder)), f"-copy-{next(self.versions)}/model"
        self.log.append(step)
        with mock.patch("tffs.vfs.transfer.MIN_COPY_IN_STORE", 1):
            has_returned = self.attempt(
                lambda: checkpoint.copy(f"{self.url}/ckpt-{step}", self.url + target), 40
            )
        if has_returned or gfile.exists(f"{self.directory}{target}.index"):
            assert version_in(self.directory + target) == self.folder[step].version
            checkpoint.delete_checkpoint(self.directory + target)
        self.check([self.folder], set(self.folder))

    def prune(self):
        rules, line = (
            self.draw_rules() | {"max_to_keep": self.draw.randint(1, 3)},
            line_of(self.folder),
        )
        if all(self.folder[step].loss is None for step in line):
            rules = {name: value for name, value in rules.items() if "best" not in name}
        arguments = [text for name, value in rules.items() for text in (_FLAGS[name], value)]
        kept, recorded = kept_by(self.folder, rules), {}
        if self.draw.random() < 0.3:
            arguments.append("--include-managed")
        else:
            recorded = next((self.folder[s].rules for s in line[::-1] if self.folder[s].rules), {})
        self.log.append(arguments)
        has_returned = self.attempt(lambda: _command("prune", self.url, *arguments), 100)
        self.check(
            [self.folder],
            kept | lasting(self.folder, recorded),
            has_returned,
            None,
            recorded | rules,
        )

    def tensorflow(self):
        """TensorFlow drops tffs's notes. What survives that needs a clock that is not behind."""
        self.restart()
        tf, draw, line = self.tf, self.draw, line_of(self.folder)
        self.now = self.latest_time = self.latest_time + 10
        model = tf.train.Checkpoint(layer={"w": tf.Variable(0.0)})
        hours = draw.choice([None, 1])
        theirs = tf.train.CheckpointManager(model, self.directory, draw.randint(1, 3), hours)
        if line and not self.may_lag:
            model.restore(theirs.latest_checkpoint).expect_partial()
            assert model.layer["w"].numpy() == self.folder[line[-1]].version
        step = max(0, max(line, default=0) + draw.choice([-1, 1, 1, 2, 4]))
        self.log.append((step, hours))
        tracked = set(map(_step_of, theirs.checkpoints))
        assert not any(self.folder[one].was_rolled_back for one in tracked & self.folder.keys())
        saved = Saved(next(self.versions), self.now, may_linger=True)
        model.layer["w"].assign(saved.version)
        os.utime(f"{theirs.save(step)}.index", (self.now, self.now))
        released = tracked - set(map(_step_of, theirs.checkpoints))
        self.folder = {
            one: replace(
                old,
                is_aside=one > step,
                was_rolled_back=old.was_rolled_back and one > step,
                is_preserved=old.is_preserved or one in released or old.was_rolled_back,
                may_linger=True,
            )
            for one, old in self.folder.items()
            if one not in released or Path(f"{self.directory}/ckpt-{one}.index").exists()
        } | {step: saved}
        self.may_lag = False
        self.check([self.folder], set(self.folder))

    def attempt(self, call, most_calls):
        """Whether the call returned. After a failure the manager may be a new process's."""
        at, mode = self.draw.randint(1, 2 * most_calls), self.draw.choice(list(MODES))
        self.watched.around = fault = Countdown(at, mode)
        try:
            call()
        except (errors.TffsError, KeyboardInterrupt):
            if not fault.has_struck:
                raise
            if self.restored is not None or mode in ("outage", "interrupt"):
                self.new_manager()
            return False
        finally:
            self.watched.around = lambda slot, call: call()
            self.counts["fault"] += fault.has_struck
            self.log.append((mode, at) if fault.has_struck else "")
        return True

    def check(self, stages, kept, has_returned=True, touched=None, rules=None):
        """The folder must be one of the stages, and the last if the call returned.

        Only the last may have lost a checkpoint, and then none of `kept`.
        """
        found = self.look()
        for stage in stages[::-1][: 1 if has_returned else None]:
            expected = {step: (saved.version, saved.is_aside) for step, saved in stage.items()}
            required = kept if stage is stages[-1] else stage.keys()
            if found.items() <= expected.items() and found.keys() >= required:
                break
        else:
            raise AssertionError(f"found {found}, but must keep {kept} of {stages[-1]}")
        self.counts["deletion"] += len(stage) - len(found)
        self.folder = {step: stage[step] for step in found}
        line = line_of(self.folder)
        if not has_returned and touched in found:
            self.folder[touched] = replace(self.folder[touched], may_linger=True)
        if has_returned and rules and all(self.folder[step].rules is not None for step in line):
            extra = [s for s in found.keys() - kept if not self.folder[s].may_linger]
            assert not extra or any(stage[s].rules is None for s in stage), (
                f"{extra} must be pruned"
            )
        assert checkpoint.CheckpointManager(self.directory).steps == line
        state = checkpoint.get_checkpoint_state(self.directory)
        named = state and _step_of(state.model_checkpoint_path)
        if not line:
            self.last_named = named
        elif state and self.may_lag and named == self.last_named and named not in line:
            latest = checkpoint.latest_checkpoint(self.directory)
            assert latest == (f"{self.directory}/ckpt-{line[-1]}" if line[-1] > named else None)
        elif state:
            assert named in (line if self.may_lag else line[-1:]), f"the state file names {named}"
            loaded = checkpoint.load_tree(self.directory)["layer"]["w"]
            assert loaded == self.folder[line[-1]].version
        if not (line and state):
            self.may_lag = self.may_lag or not has_returned
            assert self.may_lag or not line, "there is no state file"

    def look(self):
        """By step, each checkpoint's version and whether it is set aside. All must be whole."""
        try:
            listed = checkpoint.list_checkpoints(self.directory)
        except errors.NotFoundError:
            return {}
        return {saved.step: (version_in(saved.prefix), saved.is_set_aside) for saved in listed}


def _step_of(prefix):
    return int(prefix.rpartition("-")[2])


def _command(*arguments):
    result = CliRunner().invoke(cli, list(map(str, arguments)), catch_exceptions=False)
    if result.exit_code:
        raise errors.UnknownError(result.output)


@contextlib.contextmanager
def _raises(*kinds):
    with contextlib.suppress(*kinds):
        yield
        raise AssertionError("it must be refused")


def run_history(tf, root, seed, steps=40):
    """Returns how often each thing happened. TensorFlow takes part only on local disk."""
    is_remote, directory = "://" in root, f"{root}/{uuid.uuid4().hex}"
    with Watched("s3" if is_remote else "file") as watched:
        machine = Machine(None if is_remote else tf, directory, watched, seed)
        with mock.patch("time.time", lambda: machine.now):
            try:
                for _ in range(steps):
                    machine.step()
            except BaseException as error:
                error.add_note(f"seed {seed}, after:{' '.join(map(str, machine.log))}")
                raise
    return machine.counts


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=300)
    parser.add_argument("--seed", type=int, default=0, help="the first; every tenth is run on S3")
    options = parser.parse_args()
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    logging.disable(logging.ERROR)
    import tensorflow as tf

    counts, end = collections.Counter(), time.monotonic() + options.seconds
    with s3.s3_server() as server:
        bucket = server.new_bucket()
        for seed in itertools.takewhile(
            lambda _: time.monotonic() < end, itertools.count(options.seed)
        ):
            with tempfile.TemporaryDirectory(prefix="tffs-history-") as local:
                counts += run_history(tf, bucket if seed % 10 == 9 else local, seed)
            counts["history on S3" if seed % 10 == 9 else "history on disk"] += 1
    for name, count in sorted(counts.items()):
        print(f"{name:18} {count:6}")
    print("nothing lost")


if __name__ == "__main__":
    if not __debug__:
        sys.exit("the checks are assertions, so run this without -O")
    main()
