"""The routes for TRL's asynchronous trainer, with its own client and its own loop of rollouts."""

import asyncio
import queue
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import tiny
import torch


def in_flight(served):
    return "lorakit_http_in_flight 1.0" in served.http.get("/metrics").text


def test_a_request_waits_out_a_pause_and_takes_the_weights_of_after_it(serve, adapters, eventually):
    served = serve(allow_folder=adapters["wide"].parent)
    assert served.http.post("/pause").status_code == 200
    with ThreadPoolExecutor(1) as pool:
        reply = pool.submit(served.complete, model="plain")
        eventually(lambda: in_flight(served))
        assert served.load("plain", adapters["wide"], load_inplace=True).status_code == 200
        assert served.http.get("/health").status_code == 200
        assert (served.http.get("/is_paused").json(), reply.done()) == ({"is_paused": True}, False)
        served.http.post("/resume")
    assert reply.result().json()["choices"] == served.complete(model="wide").json()["choices"]


def test_a_held_request_may_hang_up_and_is_answered_when_the_server_stops(serve, eventually):
    served = serve()
    served.http.post("/pause")
    connection = served.begin("/v1/completions", {"prompt": "Hi", "max_tokens": 2})
    eventually(lambda: in_flight(served))
    connection.close()
    eventually(lambda: not in_flight(served))
    connection = served.begin("/v1/completions", {"prompt": "Hi", "max_tokens": 2})
    eventually(lambda: in_flight(served))
    served.server.close()
    assert connection.getresponse().status == 200


def test_only_an_admin_pauses(serve):
    served = serve(api_key="user", admin_key="boss")
    for path in ("/pause", "/resume"):
        assert [served.post(path, "", key).status_code for key in (None, "user", "boss")] == [401, 403, 200]
    assert "mode=abort is not supported" in served.post("/pause?mode=abort", "", "boss").text
    assert served.complete("user").status_code == 200


def first_sample(trainers, config, tokenizer):
    """What TRL's worker process does, until it has a sample to train on."""
    datasets = pytest.importorskip("datasets")
    samples = queue.Queue()
    loop = trainers.AsyncRolloutLoop(
        config,
        model_name="unused",
        dataset=datasets.Dataset.from_dict({"prompt": [[{"role": "user", "content": "The fox"}]]}),
        reward_funcs=[lambda completion_ids, **columns: [float(sum(tokens)) for tokens in completion_ids]],
        processing_class=tokenizer,
        eos_token_ids=[tiny.END],
        rollout_buffer=samples,
        model_version_value=SimpleNamespace(value=1),
        token_allowance=SimpleNamespace(value=1),
        heartbeat_value=SimpleNamespace(value=0),
        failed_event=threading.Event(),
        exception_info_queue=queue.Queue(),
        metrics_queue=queue.Queue(),
        lora_name="trl-policy",
    )
    loop._metrics_poll_s = 0.01

    async def run():
        stop = asyncio.Event()
        running = asyncio.create_task(loop._run_loops(stop))
        while samples.empty() and not running.done():
            await asyncio.sleep(0.02)
        stop.set()
        await running

    asyncio.run(run())
    return samples.get_nowait()


def test_trls_client_publishes_an_adapter_and_its_loop_samples_from_it(serve, model, tmp_path, monkeypatch, caplog):
    trainers = pytest.importorskip("trl.trainer.async_grpo_trainer")
    monkeypatch.setenv("no_proxy", "*")
    served = serve(allow_folder=tmp_path, logprobs_mode="processed_logprobs")
    sampling = {"temperature": 0.7, "num_generations": 2, "max_completion_length": 5}
    config = trainers.AsyncGRPOConfig(
        str(tmp_path), use_cpu=True, bf16=False, report_to=[], vllm_server_base_url=served.url, **sampling
    )
    accelerator = pytest.importorskip("accelerate").Accelerator(cpu=True)
    tuned = tiny.make_tuned(model, seed=5)
    client = trainers.AsyncVLLMClient(served.url, timeout=30)
    client.wait_for_server_ready()
    assert trainers.select_adapter_sync(client.get_server_info(), tuned, config)
    assert (client.get_dtype(), client.get_max_model_len()) == ("torch.float32", 1024)

    folder = str(tmp_path / ".vllm_lora" / "trl-policy-v1")
    client.pause()
    trainers.save_lora_adapter(tuned, accelerator, "default", folder)
    client.load_lora_adapter("trl-policy-v1", folder)
    client.resume()
    sample = first_sample(trainers, config, tiny.make_tokenizer())
    client.unload_lora_adapter("trl-policy-v1")
    assert "trl-policy-v1" not in served.engine.adapters
    assert [record.message for record in caplog.records if "/metrics" in record.message and "trl" in record.name] == []

    tokens = torch.tensor(sample.input_ids)
    with torch.no_grad():
        logprobs = (tuned(input_ids=tokens[None]).logits[0, :-1] / 0.7).log_softmax(-1)
    is_answer = torch.tensor(sample.completion_mask[1:], dtype=torch.bool)
    expected = logprobs.gather(1, tokens[1:, None])[is_answer, 0]
    assert len(expected)
    torch.testing.assert_close(torch.tensor(sample.old_log_probs[1:])[is_answer], expected, atol=1e-3, rtol=0)
