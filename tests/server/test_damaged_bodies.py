"""Valid bodies with a value or two changed, which reach much further than those that test_schema.py makes up."""

import json

from fuzzing import assert_is_clear, damaged, run_cases
from route_samples import BODIES
from tiny import assert_nothing_held


def strict_json(text):
    def refuse(constant):
        raise AssertionError(f"the reply holds {constant}")

    return json.loads(text, parse_constant=refuse)


def test_a_body_gets_an_answer_or_a_refusal_with_a_cause(
    serve, make_engine, agent_model, versatile_options, eventually
):
    # The hub and image fetching are off, so nothing that is made up here is looked for anywhere.
    served = serve(make_engine(agent_model, **versatile_options))

    def check(random, notes):
        path = random.choice(list(BODIES))
        notes.append(path)
        response = served.post(path, damaged(random.choice(BODIES[path]), random, notes))
        if response.status_code != 200:
            assert response.status_code in (400, 404, 422), response.text
            assert_is_clear(response.json()["error"]["message"])
            return "refused"
        replies = [response.text]
        if "event-stream" in response.headers["Content-Type"]:
            replies = [line.removeprefix("data: ") for line in response.text.split("\n") if line.startswith("data: ")]
        assert strict_json(replies[-1]).get("type") not in ("error", "response.failed"), replies[-1]
        return path

    assert run_cases(check, 100).keys() == {"refused", *BODIES}
    eventually(lambda: not served.engine.stats()["requests_running"])
    assert_nothing_held(served.engine)
