import pickle
from pathlib import Path

from stackllm import Client, OpenAI


async def test_a_simulator_that_0_2_pickled_still_answers():
    # The file is 0.2's pickle.dumps(Simulator("hi")).
    simulator = pickle.loads(Path(__file__).with_name("simulator_from_0_2.pickle").read_bytes())
    async with Client(OpenAI("model", api_key="fake", transport=simulator)) as client:
        assert (await client.complete("Hello")).text == "hi"
