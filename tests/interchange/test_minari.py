import gymnasium
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.vector.utils import batch_space

import rbtool
from rbtool.data.metadata import EnvRecipe
from rbtool.data.spaces import leaf_spaces, leaf_value
from rbtool.data.steps import ACTION, EPISODE_ID, OBSERVATION, take_rows
from rbtool.formats.minari import write_minari
from rbtool.jobs.convert import convert
from rbtool.sources import open_source
from tests.formats.support import make_export, make_steps, read_all, set_chunk_bytes

minari = pytest.importorskip("minari")
pytestmark = [
    pytest.mark.slow,
    pytest.mark.interchange,
    pytest.mark.filterwarnings("ignore::UserWarning"),
]

IMAGE = spaces.Box(0, 255, (32, 40, 3), np.uint8)
SPACES = {
    "flat": (spaces.Box(-np.inf, np.inf, (17,), np.float64), spaces.Box(-1, 1, (2, 3))),
    "discrete": (spaces.Discrete(5), spaces.Discrete(3, start=-1)),
    "nested": (
        spaces.Dict(
            goal=spaces.Box(0, 1, (2,)),
            body=spaces.Tuple([spaces.MultiBinary(3), spaces.Dict(gear=spaces.Discrete(4))]),
        ),
        spaces.Tuple([spaces.MultiDiscrete([2, 3]), spaces.Box(-1, 1, (1,))]),
    ),
    "text": (spaces.Dict(mission=spaces.Text(9, charset="abé水")), spaces.Text(4)),
    "images": (
        spaces.Dict(
            colour=IMAGE,
            grey=spaces.Box(0, 255, (32, 32), np.uint8),
            stack=spaces.Box(0, 255, (4, 32, 32), np.uint8),
        ),
        spaces.Discrete(2),
    ),
}
any_data_format = pytest.mark.parametrize("data_format", ["hdf5", "arrow", "parquet"])


@pytest.fixture(autouse=True)
def root(tmp_path, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    return tmp_path


def sample(space, count):
    """As Minari lays values out: the space's structure, with rows at its leaves."""
    if isinstance(space, spaces.Dict):
        return {name: sample(member, count) for name, member in space.items()}
    if isinstance(space, spaces.Tuple):
        return tuple(sample(member, count) for member in space)
    rows = batch_space(space, count)
    rows.seed(count)
    return list(rows.sample()) if isinstance(space, spaces.Text) else rows.sample()


def create(observation_space, action_space, lengths=(3, 1, 6), change=None, **options):
    buffers = []
    for episode, length in enumerate(lengths):
        is_last = np.arange(length) == length - 1
        columns = {
            "observations": sample(observation_space, length + 1),
            "actions": sample(action_space, length),
            "rewards": np.arange(length) / 7,
            "terminations": is_last & (episode == 0),
            "truncations": is_last & (episode != 0),
            "infos": {"pose": np.arange(4.0 * (length + 1)).reshape(-1, 2, 2)},
        }
        buffers.append(
            minari.data_collector.EpisodeBuffer(seed=2**63 + 1, **columns | (change or {}))
        )
    return minari.create_dataset_from_buffers(
        "test/theirs-v0",
        buffers,
        observation_space=observation_space,
        action_space=action_space,
        **options,
    )


def assert_same_data(ours, theirs):
    steps, same = read_all(ours), np.testing.assert_array_equal
    assert ours.metadata.observation_space == theirs.observation_space
    assert ours.metadata.action_space == theirs.action_space
    assert len(steps[EPISODE_ID]) == theirs.total_steps
    assert len(set(steps[EPISODE_ID])) == theirs.total_episodes
    for episode in theirs.iterate_episodes():
        found = take_rows(steps, steps[EPISODE_ID] == episode.id)
        for key in leaf_spaces(theirs.observation_space):
            same(found[OBSERVATION + key], leaf_value(episode.observations, key)[:-1])
            same(found["next", *OBSERVATION, *key], leaf_value(episode.observations, key)[1:])
        for key in leaf_spaces(theirs.action_space):
            same(found[ACTION + key], leaf_value(episode.actions, key))
        same(found["next", "reward"][:, 0], episode.rewards, strict=True)
        same(found["next", "terminated"][:, 0], episode.terminations, strict=True)
        same(found["next", "truncated"][:, 0], episode.truncations, strict=True)
        for name, rows in (episode.infos or {}).items():
            same(found["info", name], rows[:-1], strict=True)
            same(found["next", "info", name], rows[1:], strict=True)


def write_back(source, root):
    data = open_source(source)
    losses = write_minari(make_export(read_all(data), data.metadata, "ours-v0"), root / "ours-v0")
    return data, minari.load_dataset("ours-v0"), losses


@any_data_format
@pytest.mark.parametrize("kind", SPACES)
def test_we_read_what_minari_writes(kind, data_format, monkeypatch):
    set_chunk_bytes(monkeypatch, 1000)
    theirs = create(*SPACES[kind], data_format=data_format)
    assert_same_data(ours := open_source("test/theirs-v0"), theirs)
    assert {note.kind for note in ours.notes} == ({"lossy_images"} if kind == "images" else set())


@any_data_format
@pytest.mark.parametrize("jpeg_encoding", [True, False])
def test_images_are_told_by_how_they_are_stored(data_format, jpeg_encoding):
    # Equal frames compress to equal lengths, which HDF5 stores as a plain matrix.
    change = {"observations": np.full((3, *IMAGE.shape), 77, np.uint8)}
    options = {"data_format": data_format, "jpeg_encoding": jpeg_encoding}
    theirs = create(IMAGE, spaces.Discrete(2), [2], change, **options)
    assert_same_data(open_source("test/theirs-v0"), theirs)


@any_data_format
def test_episodes_longer_than_an_arrow_batch_are_whole(data_format):
    create(spaces.Box(0, 1, (1,)), spaces.Box(0, 1, (1,)), [40_000] * 2, data_format=data_format)
    steps = read_all(open_source("test/theirs-v0"))
    np.testing.assert_array_equal(steps["next", "reward"][:, 0], np.tile(np.arange(40_000) / 7, 2))


@pytest.mark.parametrize("kind", SPACES)
def test_minari_reads_what_we_write(kind, root, monkeypatch):
    set_chunk_bytes(monkeypatch, 1000)
    create(*SPACES[kind], author="Ada")
    ours, theirs, losses = write_back("test/theirs-v0", root)
    assert_same_data(ours, theirs)
    assert (losses, theirs.storage.metadata["author"]) == ([], {"Ada"})
    assert "ours-v0" in minari.list_local_datasets()
    assert [one["total_steps"] for one in theirs.storage.get_episode_metadata([0, 2])] == [3, 6]


def test_an_environment_survives_both_directions(root):
    env = gymnasium.wrappers.ClipAction(gymnasium.make("Pendulum-v1", max_episode_steps=5, g=3.0))
    create(env.observation_space, env.action_space, env=env)
    ours, theirs, _ = write_back("test/theirs-v0", root)
    wrappers = [{"_target_": "gymnasium.wrappers.ClipAction"}]
    kwargs = {"g": 3.0, "max_episode_steps": 5}
    assert ours.metadata.env == EnvRecipe("Pendulum-v1", kwargs, wrappers)
    recovered = theirs.recover_environment()
    assert isinstance(recovered, gymnasium.wrappers.ClipAction)
    assert (recovered.unwrapped.g, recovered.spec.max_episode_steps) == (3.0, 5)


def test_the_published_dataset_in_both_directions(datasets, root):
    folder = datasets / "minari" / "door-human-v2"
    ours, theirs, _ = write_back(folder, root)
    assert_same_data(ours, minari.MinariDataset(folder / "data"))
    assert_same_data(ours, theirs)
    assert minari.get_normalized_score(theirs, np.array(2940.578369140625)) == 1


def with_evaluation_env():
    random = np.random.default_rng(0)
    episode = minari.data_collector.EpisodeBuffer(
        observations=random.uniform(-1, 1, (6, 3)).astype(np.float32),
        actions=random.uniform(-2, 2, (5, 1)).astype(np.float32),
        rewards=[-1.0] * 5,
        terminations=[False] * 5,
        truncations=[False] * 4 + [True],
    )
    evaluation = gymnasium.make("Pendulum-v1", g=2.0, max_episode_steps=7)
    return minari.create_dataset_from_buffers(
        "swing-v0", [episode], env="Pendulum-v1", eval_env=evaluation
    )


def test_policies_are_evaluated_in_the_evaluation_env(root):
    theirs = with_evaluation_env().recover_environment(eval_env=True)
    run = rbtool.train(data="swing-v0", agent="bc", out=root / ".run", train={"steps": 2})
    observation, done, expected = theirs.reset(seed=0)[0], False, 0.0
    while not done:
        observation, reward, _, done, _ = theirs.step(run.policy(observation))
        expected += reward
    assert rbtool.evaluate(run, episodes=1)["return"]["mean"] == pytest.approx(expected)


def test_an_export_keeps_both_environments(root):
    with_evaluation_env()
    convert("swing-v0", root / ".saved")
    convert(root / ".saved", root / "again-v0", to="minari")
    again = minari.load_dataset("again-v0")
    specs = [again.recover_environment(eval_env=flag).spec for flag in (False, True)]
    assert [(one.kwargs.get("g"), one.max_episode_steps) for one in specs] == [(None, 200), (2, 7)]


def test_minari_lists_an_export_under_its_namespaces(root):
    convert(make_steps(), root / "lab" / "arm" / "reach-v2", to="minari")
    assert list(minari.list_local_datasets()) == ["lab/arm/reach-v2"]
    assert minari.namespace.list_local_namespaces() == ["lab", "lab/arm"]
    assert minari.load_dataset("lab/arm/reach-v2").spec.namespace == "lab/arm"


@pytest.mark.parametrize(
    ("given", "advised"),
    [
        ("reach", "reach-v0"),
        ("my lab/reach.1-v3", "my-lab/reach-1-v3"),
        ("data/reach-v0", "datasets/reach-v0"),
        ("a/reach-v0", "a_/reach-v0"),
    ],
)
def test_a_place_that_minari_cannot_list_is_refused(root, given, advised):
    with pytest.raises(rbtool.InputError, match=f"Write to {root / advised} instead"):
        convert(make_steps(), root / given, to="minari")
    convert(make_steps(), root / advised, to="minari")
    assert list(minari.list_local_datasets()) == [advised]
    assert minari.load_dataset(advised).total_steps == 5


def test_an_unversioned_export_elsewhere_says_its_id(root, tmp_path_factory):
    folder = tmp_path_factory.mktemp("elsewhere") / "reach"
    lost = convert(make_steps(), folder, to="minari")["target"]["lost"]
    assert any("this dataset's is reach-v0" in sentence for sentence in lost)
    folder.rename(root / "reach-v0")
    assert list(minari.list_local_datasets()) == ["reach-v0"]
