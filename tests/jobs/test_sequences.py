"""An agent that needs sequences, under each slice sampler and in each mode."""

import pytest
import torch

import rbtool
from rbtool.config.auto import candidate_configs, with_auto_defaults
from rbtool.config.compose import ConfigRequest, resolve
from rbtool.config.schemas import TrainConfig
from rbtool.jobs.train import check_classes
from tests.jobs import support
from tests.jobs.support import collected

TRAIN = "train agent._target_=tests.jobs.test_sequences.Reader"
SHORT = "train.batch_size=120 train.steps=3 train.eval_every=0"
COLLECTING = "env.num_envs=2 collector.init_random_frames=200 collector.frames_per_batch=10"


class Reader:
    """Keeps its batches, and gives each step its slot as an error, and padding NaN."""

    needs = ("sequences", "return_to_go")

    def __init__(self, task):
        self.policy = rbtool.Policy.for_task(task, [4])

    def update(self, batch):
        support.batches.append(batch)
        return {"td_error": batch["index"].float().where(batch["mask"], torch.nan)}

    def state_dict(self):
        return {}

    def load_state_dict(self, state):
        pass


class Discounting(Reader):
    def __init__(self, task, gamma=0.5):
        super().__init__(task)


@pytest.fixture(autouse=True)
def data(cli):
    collected("env=cartpole collector.total_frames=300 env.num_envs=2")
    collected("env=cartpole collector.total_frames=200 seed=1", out="e")


def assert_sequences(batches, length):
    assert batches
    for batch in batches:
        mask = batch["mask"]
        assert batch.shape == mask.shape == (len(batch), length) and mask.dtype == torch.bool
        assert mask[:, 0].all() and (mask[:, 1:] <= mask[:, :-1]).all()
        assert all(values.isfinite().all() for values in batch.values(True, True))
        follows = mask[:, 1:]
        earlier, later = batch[:, :-1][follows], batch[:, 1:][follows]
        assert torch.equal(later["observation"], earlier["next", "observation"])
        # Each of CartPole's rewards is 1.
        assert torch.equal(later["return_to_go"] + 1, earlier["return_to_go"])
        assert (batch["return_to_go"][mask & batch["next", "terminated"][..., 0]] == 1).all()
        assert ("next", "steps") not in batch.keys(True)


@pytest.mark.parametrize("sampler", ["slice", "slice_without_replacement", "prioritized_slice"])
@pytest.mark.parametrize(
    ("options", "length"),
    [
        ("data=d sampler.slice_len=12", 12),
        ("data=[d,e] sampler.num_slices=4 sampler.strict_length=false", 30),
        (f"mode=online env=cartpole {COLLECTING} sampler.slice_len=20 sampler.min_length=1", 20),
        (f"mode=online env=cartpole {COLLECTING} sampler.num_slices=12 buffer.num_shards=2", 10),
    ],
)
def test_every_slice_sampler_gives_sequences(cli, batches, pretend_ray, sampler, options, length):
    cli.ok(f"{TRAIN} {SHORT} sampler={sampler} {options} out=r")
    assert_sequences(batches, length)
    if "without" not in sampler:  # A pass may have fewer episodes than that.
        assert len(batches[0]) == 120 // length
    is_padded = not all(batch["mask"].all() for batch in batches)
    assert is_padded == ("strict_length" in options or "min_length" in options)


def test_without_a_sampler_slices_start_at_any_step_also_in_fine_tuning(cli, batches):
    cli.ok(f"{TRAIN} {SHORT} data=d out=r")
    cli.ok(f"{TRAIN} {SHORT} mode=finetune init_from=r data=d out=s")
    cli.ok("train --resume s train.steps=5 --trust")
    assert_sequences(batches, 8)
    assert len(batches) == 8 and not all(batch["mask"].all() for batch in batches)


def test_a_discounting_agent_gets_single_steps_online_and_finite_padding(cli, batches):
    cli.ok(f"{TRAIN.replace('Reader', 'Discounting')} {SHORT} mode=online env=cartpole out=r")
    for batch in batches:
        assert ("next", "steps") not in batch.keys(True)
        assert (batch["return_to_go"][~batch["mask"]] == 0).all()
        assert batch["return_to_go"].max() <= 2


@pytest.mark.parametrize(
    ("options", "fix"),
    [
        ("sampler=random", "Use sampler=slice."),
        ("sampler=prioritized", "Use sampler=prioritized_slice."),
        ("sampler=slice sampler.flatten=true", "Remove sampler.flatten."),
        ("sampler=slice sampler.min_length=9", "Lower it."),
    ],
)
def test_a_sampler_without_sequences_is_refused(cli, options, fix):
    outcome = cli.run(f"{TRAIN} {SHORT} data=d {options} out=r")
    assert outcome.code == 2 and fix in outcome.err


@pytest.mark.parametrize("sampler", [[], ["sampler=slice", "sampler.slice_len=4"]])
def test_a_candidate_of_auto_that_needs_sequences_keeps_the_runs_sampler(sampler):
    mine = "+agent.candidates.mine={_target_:tests.jobs.test_sequences.Reader,updates:3}"
    config = resolve(ConfigRequest(TrainConfig, ["agent=auto", "data=d", mine, *sampler]))
    candidate = candidate_configs(*with_auto_defaults(config))["mine"]
    check_classes(candidate)
    assert candidate.sampler == config.sampler
