from contextlib import closing

from prometheus_client import REGISTRY
from service import ONE_ARM, start_task

from banditstream.engine.learner import Learner
from banditstream_agents.worker import Worker


def test_each_step_adds_the_learners_outlier_counts(service, tmp_path, monkeypatch):
    deployment = service(ONE_ARM.replace("bandits.b", "bandits.noisy"), partitions=1)
    monkeypatch.setattr(Learner, "take_outlier_counts", lambda _: {"reward": 3, "feature": 1})
    with closing(Worker(deployment.config, tmp_path / "state")) as worker:
        member = start_task(worker)
        for _ in range(2):
            worker.process_fetch({}, member)
    for cause, expected_count in {"reward": 6, "feature": 2}.items():
        labels = {"bandit": "noisy", "cause": cause}
        assert REGISTRY.get_sample_value("banditstream_outliers_total", labels) == expected_count
