"""Running the study that a deployment has loaded, through its webserver."""

import json
import time
from http.client import HTTPException
from typing import Any
from urllib.error import HTTPError
from urllib.parse import urlsplit
from urllib.request import Request, urlopen

from capprov.messages import CapprovError, console

_POLL_SECONDS = 2
_OUTAGE_SECONDS = 1800
_LOAD_ERRORS = """{ workspaceOrError { ... on Workspace { locationEntries {
    locationOrLoadError { ... on PythonError { message } }
} } } }"""
_EVENTS = """query($id: ID!, $cursor: String) { runOrError(runId: $id) {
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


def _launch(url: str, until: str | None) -> str:
    from dagster_graphql import DagsterGraphQLClient, DagsterGraphQLClientError

    entries = graphql(url, _LOAD_ERRORS)["workspaceOrError"]["locationEntries"]
    load_errors = [(entry["locationOrLoadError"] or {}).get("message", "") for entry in entries]
    parts = urlsplit(url)
    client = DagsterGraphQLClient(parts.netloc, use_https=parts.scheme == "https", path_prefix=parts.path)
    try:
        return client.submit_job_execution("run_study", op_selection=[f"*{until}"] if until else None)
    except DagsterGraphQLClientError as error:
        raise CapprovError(f"{url} refused the run: {error.args[-1]}. {' '.join(load_errors)}".strip()) from None


def _run_state(url: str, run_id: str, cursor: str | None) -> dict[str, Any]:
    """The run with its events after the cursor. It waits out a restart of the webserver or of its database."""
    deadline = time.monotonic() + _OUTAGE_SECONDS
    while True:
        time.sleep(_POLL_SECONDS)
        try:
            if "status" in (run := graphql(url, _EVENTS, id=run_id, cursor=cursor)["runOrError"]):
                return run
            problem = f"{url}: {run['message'].strip()}"
        except CapprovError as error:
            problem = str(error)
        if time.monotonic() > deadline or "could not be found" in problem:
            raise CapprovError(f"{problem}. This command no longer follows the run.")


def _follow(url: str, run_id: str) -> str:
    results, failures, cursor, has_ended = [], [], None, False
    while True:
        run = _run_state(url, run_id, cursor)
        cursor, tags = run["eventConnection"]["cursor"], {tag["key"]: tag["value"] for tag in run["tags"]}
        for event in run["eventConnection"]["events"]:
            match event["__typename"]:
                case "ExecutionStepSuccessEvent" if not event["stepKey"].startswith(("find_", "finish_")):
                    console.print(f"{event['stepKey']}: done")
                case "EngineEvent" if event["message"].startswith("The pod of"):
                    console.print(event["message"])
                case "ExecutionStepOutputEvent":
                    results += [entry["text"] for entry in event["metadataEntries"] if entry.get("text")]
                case "ExecutionStepFailureEvent":
                    causes = "".join(cause["message"] for cause in (event["error"] or {}).get("causes", []))
                    failures.append((event["failureMetadata"] or {}).get("description") or causes or event["message"])
        if again := tags.get("dagster/auto_retry_run_id"):
            console.print(f"The run was lost, and goes on as {url.rstrip('/')}/runs/{again}.")
            return _follow(url, again)
        if has_ended and run["status"] == "SUCCESS":
            return "\n".join(sorted(results, key=lambda text: "Report: " in text))
        if has_ended and tags.get("dagster/will_retry") != "true":
            raise CapprovError("\n".join(failures) or f"the run ended as {run['status']}")
        has_ended = run["status"] in ("SUCCESS", "FAILURE", "CANCELED")  # one more look gets its last events and tags


def run_remotely(url: str, until: str | None) -> str:
    """Launches `run_study`, relays its progress to stderr, and returns what it has for stdout."""
    run_id = _launch(url, until)
    console.print(f"Launched {url.rstrip('/')}/runs/{run_id}. It goes on if you stop this command.")
    return _follow(url, run_id)
