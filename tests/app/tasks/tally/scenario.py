"""What `test_third_task.py` runs, once the table has the toy's entry."""

import asyncio

import pytest
from prometheus_client.parser import text_string_to_metric_families

from parley.app.settings import Settings
from parley.deployments.placement import Placement, place
from parley.engines.types import ParleyError, SetupError
from tests.app.tasks.tally.types import Add, Done, End, TallyRequest, Total
from tests.support.local import LocalServer

MODEL = {"task": "tally", "source": "nowhere", "factor": 10}
ARGS = {"models": {"sum": MODEL}, "limits": {"tallies": 1}}


def run():
    check_settings_and_placement()
    with LocalServer(ARGS) as server:
        assert server.http.get("/v2/health/ready").status_code == 200
        job = server.run(open_job(server))
        check_status(server, tallies=1)
        check_admission(server)
        server.run(asyncio.wait_for(check_failover(server, job), 60))
        server.run(asyncio.wait_for(check_probe(server), 60))
        server.assert_at_rest()
        check_status(server, tallies=0)
        check_metrics(server)
        check_other_tasks_routes(server)


async def open_job(server):
    job = server.front_of[server.url]._jobs.new(TallyRequest("sum"))
    await job.admit()
    return job


def check_settings_and_placement():
    settings = Settings.read({"models": {"sum": MODEL}})
    assert settings.limits.tallies == 16
    assert place(settings, [{"CPU": 4, "GPU": 1}]) == {"default": Placement(gpus=1, threads=4, cpus=0, surge=False)}
    with pytest.raises(SetupError, match=r"^models\.sum: unknown key 'factr'\. Did you mean 'factor'"):
        Settings.read({"models": {"sum": MODEL | {"factr": 1}}})


def check_status(server, tallies):
    status = server.http.get("/v2/status").json()
    (worker,) = status["workers"]
    assert worker["models"] == {"sum": "python"}
    for counts in (status, worker):
        assert (counts["requests"], counts["sequences"], counts["tallies"]) == (0, 0, tallies)
    assert f'parley_tallies{{pool="default",worker="{worker["name"]}"}} {tallies}.0' in server.http.get("/metrics").text


def check_admission(server):
    with server.ingress() as other:
        refused_by_the_worker = server.front_of[other]._jobs
        refused_by_the_ingress = server.front_of[server.url]._jobs
        for jobs in (refused_by_the_worker, refused_by_the_ingress):
            with pytest.raises(ParleyError, match="at its limit of 1 tallies per worker"):
                server.run(jobs.new(TallyRequest("sum")).admit())


async def check_failover(server, job):
    job.send(Add(1))
    assert await job.receive() == Total(10)

    job.send(Add(2))  # it is on its way when the worker dies
    server.cluster.remove(server.link)
    job.send(Add(3))  # and for this one there is no worker
    await server.cluster.add()
    assert [await job.receive(), await job.receive()] == [Total(30), Total(60)]

    job.send(End())
    assert await job.receive() == Done(60)


async def check_probe(server):
    (checkup,) = server.link._checkups.values()
    assert await checkup._probe() == Done(10)


def check_metrics(server):
    families = text_string_to_metric_families(server.http.get("/metrics").text)
    samples = [sample for family in families for sample in family.samples]

    def value(name, **labels):
        wanted = (labels | {"model": "sum"}).items()
        return sum(each.value for each in samples if each.name == f"parley_{name}" and wanted <= each.labels.items())

    assert value("numbers_total") == 3
    assert value("failovers_total", cause="died") == 1
    assert value("endings_total", kind="done") == 1
    assert value("refusals_total", code="overloaded") == 1
    assert value("workers") == 1


def check_other_tasks_routes(server):
    assert [(card["id"], card["task"]) for card in server.http.get("/v1/models").json()["data"]] == [("sum", "tally")]
    refused = server.http.post("/v2/models/sum/generate", json={"text_input": "a"})
    assert refused.status_code == 400 and "does not generate" in refused.text
