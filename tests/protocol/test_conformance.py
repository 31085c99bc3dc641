import asyncio
import json
from pathlib import Path

import jsonschema
import pytest

import sandboxd
from sandboxd.client import conformance
from sandboxd.wire import openapi

CASES = conformance.load("base") + conformance.load("extended")


def faults(send, workspace):
    return {case.name: fault for case in CASES if (fault := conformance.run(case, send, workspace))}


def validator(path, method, status):
    document = openapi.document()
    answer = document["paths"][path][method]["responses"]
    schema = answer.get(str(status), answer["default"])["content"]["application/json"]["schema"]
    return jsonschema.Draft202012Validator(schema | {"components": document["components"]})


def test_over_raw_http_with_answers_as_documented(daemon, session):
    def send(body):
        status, answer, _ = daemon.http("POST", f"/sessions/{session.id}", body)
        validator("/sessions/{id}", "post", status).validate(answer)
        return status, answer

    assert faults(send, session.info()["workspace"]) == {}


@pytest.mark.native
def test_through_the_client(session):
    assert faults(conformance.through(session.call), session.info()["workspace"]) == {}


@pytest.mark.native
def test_through_the_async_client(daemon, session):
    with asyncio.Runner() as runner:
        client = sandboxd.AsyncClient(daemon.url, daemon.token)
        send = conformance.through(lambda body: runner.run(client.session(session.id).call(body)))
        found = faults(send, session.info()["workspace"])
        runner.run(client.close())
    assert found == {}


def test_embedded(scratch):
    with sandboxd.local(scratch) as session:
        assert faults(conformance.through(session.call), str(scratch)) == {}


def test_a_server_that_answers_wrongly_fails_every_case():
    assert faults(lambda body: (200, {}), "/workspace").keys() == {case.name for case in CASES}


@pytest.mark.native
def test_management_answers_are_as_documented(daemon, session):
    for method, path, documented in [
        ("get", "/status", "/status"),
        ("get", "/sessions", "/sessions"),
        ("get", f"/sessions/{session.id}", "/sessions/{id}"),
        ("post", "/tokens", "/tokens"),
    ]:
        status, answer, _ = daemon.http(method.upper(), path)
        assert status < 300
        validator(documented, method, status).validate(answer)


def test_the_committed_openapi_document_is_current():
    committed = Path(__file__).parents[2] / "protocol" / "openapi.json"
    assert json.loads(committed.read_text()) == openapi.document(), "run `make openapi`"
