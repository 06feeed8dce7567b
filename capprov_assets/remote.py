"""Running the study that a deployment has loaded, through its webserver."""

import json
import time
from collections.abc import Iterator
from http.client import HTTPException
from typing import Any
from urllib.error import HTTPError
from urllib.parse import urlsplit
from urllib.request import Request, urlopen

from dagster_graphql import DagsterGraphQLClient, DagsterGraphQLClientError

from capprov.messages import CapprovError, console

ENDS = ("SUCCESS", "FAILURE", "CANCELED")
_POLL_SECONDS = 2
_OUTAGE_SECONDS = 1800
_LOAD_ERRORS = """{ workspaceOrError { ... on Workspace { locationEntries {
    locationOrLoadError { ... on PythonError { message } }
} } } }"""
_EVENTS = """query($id: ID!, $cursor: String) { runOrError(runId: $id) {
    __typename
    ... on Error { message }
    ... on Run { status tags { key value } eventConnection(afterCursor: $cursor) { cursor events {
        __typename
        ... on MessageEvent { message stepKey }
        ... on ExecutionStepOutputEvent { metadataEntries { ... on TextMetadataEntry { text } } }
        ... on ExecutionStepFailureEvent { failureMetadata { description } error { causes { message } } }
    } } }
} }"""


def graphql(url: str, query: str, **variables: Any) -> Any:
    """For what Dagster's client does not offer, such as a run's log."""
    body = json.dumps({"query": query, "variables": variables}).encode()
    try:
        request = Request(f"{url.rstrip('/')}/graphql", body, {"Content-Type": "application/json"})
        with urlopen(request, timeout=120) as response:
            answer = json.load(response)
    except (OSError, ValueError, HTTPException) as error:
        failed = isinstance(error, HTTPError) and error.code == 500  # as when its database restarts
        problem = "the webserver failed" if failed else "no Dagster webserver answers there"
        raise CapprovError(f"{url}: {problem}: {getattr(error, 'reason', error)}") from None
    if answer.get("errors"):
        raise CapprovError(f"{url}: {answer['errors'][0]['message']}")
    return answer["data"]


def client(url: str) -> DagsterGraphQLClient:
    parts = urlsplit(url)
    return DagsterGraphQLClient(parts.netloc, use_https=parts.scheme == "https", path_prefix=parts.path)


def launch(url: str, job: str, **options: Any) -> str:
    entries = graphql(url, _LOAD_ERRORS)["workspaceOrError"]["locationEntries"]
    load_errors = [(entry["locationOrLoadError"] or {}).get("message", "") for entry in entries]
    try:
        return client(url).submit_job_execution(job, **options)
    except DagsterGraphQLClientError as error:
        raise CapprovError(f"{url} refused the run: {error.args[-1]}. {' '.join(load_errors)}".strip()) from None


def poll(url: str, run_id: str) -> Iterator[dict[str, Any]]:
    """The run, again and again, with its new events. It waits out a restart of the webserver or of its database."""
    cursor, last_answer = None, time.monotonic()
    while True:
        time.sleep(_POLL_SECONDS)
        try:
            run = graphql(url, _EVENTS, id=run_id, cursor=cursor)["runOrError"]
        except CapprovError as error:
            run = {"message": str(error)}
        if "status" in run:
            cursor, last_answer = run["eventConnection"]["cursor"], time.monotonic()
            yield run
        elif time.monotonic() - last_answer > _OUTAGE_SECONDS or run.get("__typename") == "RunNotFoundError":
            raise CapprovError(f"cannot follow the run any more: {run['message'].strip()}")


def output_text(event: dict[str, Any]) -> str:
    return "".join(entry.get("text", "") for entry in event["metadataEntries"])


def failure_text(event: dict[str, Any]) -> str:
    causes = "".join(cause["message"] for cause in (event["error"] or {}).get("causes", []))
    return (event["failureMetadata"] or {}).get("description") or causes or event["message"]


def follow(url: str, run_id: str) -> str:
    """Relays a run's progress to stderr, and returns what it has for stdout."""
    console.print(f"Following {url.rstrip('/')}/runs/{run_id}. It goes on if you stop this command.")
    results, failures, status = [], [], ""
    for run in poll(url, run_id):
        for event in run["eventConnection"]["events"]:
            match event["__typename"]:
                case "ExecutionStepSuccessEvent" if not event["stepKey"].startswith(("find_", "finish_")):
                    console.print(f"{event['stepKey']}: done")
                case "EngineEvent" if event["message"].startswith("The pod of"):
                    console.print(event["message"])
                case "ExecutionStepOutputEvent":
                    results.append(output_text(event))
                case "ExecutionStepFailureEvent":
                    failures.append(failure_text(event))
        tags = {tag["key"]: tag["value"] for tag in run["tags"]}
        if again := tags.get("dagster/auto_retry_run_id"):
            console.print("The run was lost, and has been launched again.")
            return follow(url, again)
        if status in ENDS and tags.get("dagster/will_retry") != "true":
            break
        status = run["status"]  # one more look after its end gets its last events and tags
    if status != "SUCCESS":
        raise CapprovError("\n".join(failures) or f"the run ended as {status}. Its page says why.")
    return "\n".join(sorted(filter(None, results), key=lambda text: "Report: " in text))
