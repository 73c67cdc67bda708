"""Several ranks give one process's tokens, or an error."""

import json
import os
import signal
import socket
import subprocess
import sys
from contextlib import ExitStack

import numpy as np
import openai
import pytest
import tiny

import moeedge
from moeedge.ranks.group import owners
from moeedge.store.folder import Folder

PROMPT = tiny.TEXT * 4  # It takes two chunks.


def expected_text(bundle, prompt):
    return "".join(token.text for token in moeedge.load(bundle).generate(prompt, 20, ignore_eos=True))


@pytest.fixture
def start():
    """Starts ranks with torchrun's variables, but with no agent that would end them all when one ends."""
    with ExitStack() as stack:

        def start_ranks(*commands):
            with socket.create_server(("127.0.0.1", 0)) as free:
                port = free.getsockname()[1]
            shared = dict.fromkeys(("WORLD_SIZE", "LOCAL_WORLD_SIZE"), str(len(commands)))
            shared |= {"TORCHELASTIC_RUN_ID": "test", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port)}
            ranks = []
            for rank, words in enumerate(commands):
                process = subprocess.Popen(
                    [sys.executable, "-m", "moeedge", *map(str, words)],
                    env=os.environ | shared | {"RANK": str(rank)},
                    stdin=subprocess.DEVNULL,
                    stdout=subprocess.PIPE,
                    stderr=subprocess.PIPE,
                    text=True,
                )
                ranks.append(stack.enter_context(process))
                stack.callback(process.kill)
            return ranks

        yield start_ranks


@pytest.mark.parametrize("ranks", [2, 3, 8])
def test_each_rank_holds_its_share_and_the_first_has_the_most_used(made, ranks):
    manifest = Folder(made("bundle")).manifest
    for layer, shares in zip(owners(manifest, ranks), map(np.array, manifest.expert_shares()), strict=True):
        assert np.ptp(np.bincount(layer, minlength=ranks)) <= 1
        assert shares[layer == 0].min() >= shares[layer > 0].max()


@pytest.mark.parametrize(("family", "ranks"), [("qwen3_moe", 2), ("qwen3_next", 3)])
def test_torchrun_gives_one_process_s_answer_once(made, family, ranks):
    torchrun = sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", str(ranks)
    words = (
        "run",
        made("bundle", family),
        "--raw",
        "-p",
        PROMPT,
        "--max-tokens",
        "20",
        "--ignore-eos",
        "--json",
    )
    done = subprocess.run(
        [*torchrun, "-m", "moeedge", *words],
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        check=True,
    )
    assert json.loads(done.stdout)["text"] == expected_text(made("bundle", family), PROMPT)
    assert done.stderr.count(f"{ranks} ranks): 20 tokens") == 1


@pytest.mark.parametrize(("lost", "how"), [(1, signal.SIGKILL), (1, signal.SIGSTOP), (0, signal.SIGSTOP)])
def test_a_server_gives_the_same_bits_until_a_rank_is_lost(made, start, lost, how):
    ranks = start(*[("serve", made("bundle"), "--port", 0, "--json")] * 2)
    url = json.loads(ranks[0].stdout.readline())["url"]
    client, ids = openai.OpenAI(base_url=url, api_key="none", max_retries=0), tiny.tokens(30)

    def ask():
        return client.completions.create(
            model="granitemoe", prompt=ids, max_tokens=5, temperature=0, logprobs=0
        )

    alone = moeedge.load(made("bundle")).generate(ids, 5, logprobs=0)
    list(alone)
    assert ask().choices[0].logprobs.token_logprobs == [each.chosen for each in alone.logprobs]
    ranks[lost].send_signal(how)
    if lost:
        with pytest.raises(openai.APIStatusError, match="Rank 1 is lost"):
            ask()
    else:
        errors = ranks[1].communicate(timeout=60)[1]
        assert ranks[1].returncode == 1 and "Rank 0 is lost" in errors and "Traceback" not in errors


def test_ranks_with_different_models_are_refused(made, start):
    for rank in start(
        *(("run", made("bundle", family), "-p", "Hi") for family in ("granitemoe", "qwen3_moe"))
    ):
        output, errors = rank.communicate(timeout=120)
        assert rank.returncode == 1 and "Rank 1 has another model" in errors and not output
