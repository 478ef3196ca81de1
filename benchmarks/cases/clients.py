"""Whether agent frameworks, with their default settings, finish a tool round trip and a typed answer.

It serves the model on loopback. The frameworks are installed with the `clients` extra.
"""

import argparse
import asyncio
import json
import os
from collections.abc import Callable

import openai
import pydantic

from benchmarks.measuring import GRANITE, MODEL_HELP, Report, add_parts, failed, model_name
from benchmarks.serving import serve

NAME, KEY = "model", "none"
ASK_WEATHER, ASK_CITY = "What is the weather in Paris?", "In which city and country is the Eiffel Tower?"
WEATHER = "Sunny, and 23 degrees."
cities_asked: list[str] = []


class City(pydantic.BaseModel):
    city: str
    country: str


class GetWeather(pydantic.BaseModel):
    city: str


def get_weather(city: str) -> str:
    """Get the current weather in a city."""
    cities_asked.append(city)
    return WEATHER


# Each returns the answer after the tool's result, and the typed answer.


def openai_chat(url: str) -> tuple[str, City]:
    chat = openai.OpenAI(base_url=url, api_key=KEY).chat.completions
    tools = [openai.pydantic_function_tool(GetWeather, name="get_weather", description=get_weather.__doc__)]
    messages = [{"role": "user", "content": ASK_WEATHER}]
    message = chat.parse(model=NAME, messages=messages, tools=tools).choices[0].message
    messages.append(message)
    for call in message.tool_calls or ():
        result = get_weather(call.function.parsed_arguments.city)
        messages.append({"role": "tool", "tool_call_id": call.id, "content": result})
    answer = chat.parse(model=NAME, messages=messages, tools=tools).choices[0].message.content
    typed = chat.parse(model=NAME, messages=[{"role": "user", "content": ASK_CITY}], response_format=City)
    return answer, typed.choices[0].message.parsed


def openai_responses(url: str) -> tuple[str, City]:
    responses = openai.OpenAI(base_url=url, api_key=KEY).responses
    tools = [openai.pydantic_function_tool(GetWeather, name="get_weather", description=get_weather.__doc__)]
    items = [{"role": "user", "content": ASK_WEATHER}]
    with responses.stream(model=NAME, input=items, tools=tools) as stream:
        output = stream.get_final_response().output
    items += output
    for call in (item for item in output if item.type == "function_call"):
        result = get_weather(**json.loads(call.arguments))
        items.append({"type": "function_call_output", "call_id": call.call_id, "output": result})
    answer = responses.parse(model=NAME, input=items, tools=tools).output_text
    return answer, responses.parse(model=NAME, input=ASK_CITY, text_format=City).output_parsed


def langchain(url: str) -> tuple[str, City]:
    from langchain.agents import create_agent
    from langchain_openai import ChatOpenAI

    model = ChatOpenAI(model=NAME, base_url=url, api_key=KEY)
    state = create_agent(model, [get_weather]).invoke(
        {"messages": [{"role": "user", "content": ASK_WEATHER}]}
    )
    return state["messages"][-1].text, model.with_structured_output(City).invoke(ASK_CITY)


def pydantic_ai(url: str) -> tuple[str, City]:
    from pydantic_ai import Agent
    from pydantic_ai.models.openai import OpenAIChatModel
    from pydantic_ai.providers.openai import OpenAIProvider

    model = OpenAIChatModel(NAME, provider=OpenAIProvider(base_url=url, api_key=KEY))
    answer = Agent(model, tools=[get_weather]).run_sync(ASK_WEATHER).output
    return answer, Agent(model, output_type=City).run_sync(ASK_CITY).output


def openai_agents(url: str) -> tuple[str, City]:
    import agents

    async def run_both() -> tuple[str, City]:
        agents.set_default_openai_client(openai.AsyncOpenAI(base_url=url, api_key=KEY), use_for_tracing=False)
        with_tool = agents.Agent("Weather", model=NAME, tools=[agents.function_tool(get_weather)])
        typed = agents.Agent("Cities", model=NAME, output_type=City)
        answer = (await agents.Runner.run(with_tool, ASK_WEATHER)).final_output
        return answer, (await agents.Runner.run(typed, ASK_CITY)).final_output

    agents.set_tracing_disabled(True)  # or it would send its traces to OpenAI
    return asyncio.run(run_both())


CLIENTS = {
    each.__name__: each for each in (openai_chat, openai_responses, langchain, pydantic_ai, openai_agents)
}


def problem_of(client: Callable[[str], tuple[str, City]], url: str) -> str | None:
    cities_asked.clear()
    answer, typed = client(url)
    print(
        f"  {client.__name__}: asked for {cities_asked}, answered {answer!r}, and typed {typed!r}", flush=True
    )
    if not cities_asked or "Paris" not in cities_asked[0] or "23" not in (answer or ""):
        return "The tool's result did not reach the answer."
    return None if "Paris" in typed.city else "The typed answer is wrong."


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--model", type=model_name, default=GRANITE, help=MODEL_HELP)
    add_parts(parser, CLIENTS)


def run(options: argparse.Namespace) -> Report:
    os.environ["NO_PROXY"] = "127.0.0.1"
    problems = {}
    with serve(options.model, "--served-model-name", NAME) as served:
        for name in options.parts:
            try:
                problems[name] = problem_of(CLIENTS[name], f"http://127.0.0.1:{served.port}/v1")
            except Exception as error:  # each framework has its own
                problems[name] = repr(error)
            print(f"{name}: {problems[name] or 'passed'}", flush=True)
    return {"problems": problems, "failed_checks": failed({name: not problems[name] for name in problems})}
