"""Requests that schemathesis makes from the server's own OpenAPI schema, valid and not."""

import os

import pytest
import schemathesis
from hypothesis import HealthCheck, Phase, given, settings
from schemathesis.checks import not_a_server_error

EXAMPLES = int(os.environ.get("SCHEMA_EXAMPLES", "12"))


@pytest.mark.timeout(0 if "SCHEMA_EXAMPLES" in os.environ else 120)
@pytest.mark.parametrize("mode", list(schemathesis.GenerationMode), ids=lambda mode: mode.value)
def test_no_request_gets_a_server_error(serve, make_engine, tmp_path, monkeypatch, mode):
    monkeypatch.chdir(tmp_path)
    # The hub and image fetching are off, so nothing that is made up here is looked for anywhere.
    served = serve(make_engine(max_model_len=48, adapter_dir=tmp_path))
    schema, statuses = schemathesis.openapi.from_url(f"{served.url}/openapi.json"), set()
    for operation in (result.ok() for result in schema.get_all_operations()):
        if mode.is_negative and not (operation.body or operation.query):
            continue

        @settings(max_examples=EXAMPLES, suppress_health_check=list(HealthCheck), phases=[Phase.generate])
        @given(operation.as_strategy(generation_mode=mode))
        def check(case):
            response = case.call_and_validate(checks=[not_a_server_error])
            assert response.status_code != 424  # which is TGI's 500
            statuses.add(response.status_code)

        check()
        served.http.post("/resume")  # or every request after /pause would wait
    assert statuses >= ({400, 422} if mode.is_negative else {200, 400, 404, 422})
    assert served.complete().status_code == 200
