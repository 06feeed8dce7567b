"""Running the study that a deployment has loaded, through its webserver."""

import json
import time
from collections.abc import Iterator
from typing import Any
from urllib.request import Request, urlopen

from capprov.messages.errors import CapprovError
from capprov.messages.progress import console

_POLL_SECONDS = 2
_LOCATIONS = """{ workspaceOrError { ... on Workspace { locationEntries { name locationOrLoadError {
    ... on RepositoryLocation { repositories { name jobs { name } } }
    ... on PythonError { message }
} } } } }"""
_LAUNCH = """mutation($params: ExecutionParams!) { launchRun(executionParams: $params) {
    __typename ... on LaunchRunSuccess { run { id } } ... on Error { message }
} }"""
_EVENTS = """query($id: ID!, $cursor: String) { logsForRun(runId: $id, afterCursor: $cursor) {
    ... on EventConnection { cursor events {
        __typename
        ... on MessageEvent { message }
        ... on ExecutionStepOutputEvent { metadataEntries { ... on TextMetadataEntry { text } } }
        ... on ExecutionStepFailureEvent { failureMetadata { description } error { causes { message } } }
    } }
} }"""


def graphql(url: str, query: str, **variables: Any) -> Any:
    body = json.dumps({"query": query, "variables": variables}).encode()
    try:
        request = Request(f"{url.rstrip('/')}/graphql", body, {"Content-Type": "application/json"})
        with urlopen(request, timeout=120) as response:
            answer = json.load(response)
    except (OSError, ValueError) as error:
        raise CapprovError(f"{url}: no Dagster webserver answers there: {getattr(error, 'reason', error)}") from None
    if answer.get("errors"):
        raise CapprovError(f"{url}: {answer['errors'][0]['message']}")
    return answer["data"]


def find_job(url: str, job: str) -> dict[str, str]:
    """The selector of a job in the webserver's workspace."""
    errors = []
    for entry in graphql(url, _LOCATIONS)["workspaceOrError"]["locationEntries"]:
        location = entry["locationOrLoadError"] or {}
        errors += [location["message"].strip()] if "message" in location else []
        for repository in location.get("repositories", []):
            if {"name": job} in repository["jobs"]:
                return {"repositoryLocationName": entry["name"], "repositoryName": repository["name"], "jobName": job}
    raise CapprovError(" ".join([f"{url} has not loaded a capprov study.", *errors]))


def _events(url: str, run_id: str) -> Iterator[dict[str, Any]]:
    cursor = None
    while True:
        page = graphql(url, _EVENTS, id=run_id, cursor=cursor)["logsForRun"]
        if not page:
            raise CapprovError("the run was deleted")
        yield from page["events"]
        cursor = page["cursor"]
        time.sleep(_POLL_SECONDS)


def run_remotely(url: str, until: str | None) -> str:
    """Launches `run_study`, relays its log to stderr, and returns what it has for stdout."""
    config = {"ops": {"walk_study": {"config": {"until": until}}}}
    launch = graphql(url, _LAUNCH, params={"selector": find_job(url, "run_study"), "runConfigData": config})
    if "run" not in launch["launchRun"]:
        raise CapprovError(f"{url} refused the run: {launch['launchRun']}")
    run_id = launch["launchRun"]["run"]["id"]
    console.print(f"Launched {url.rstrip('/')}/runs/{run_id}. It goes on if you stop this command.")
    result = failure = ""
    for event in _events(url, run_id):
        match event["__typename"]:
            case "LogMessageEvent":
                console.print(event["message"])
            case "ExecutionStepOutputEvent":
                result = "\n".join(entry["text"] for entry in event["metadataEntries"] if entry)
            case "ExecutionStepFailureEvent":
                causes = [cause["message"] for cause in (event["error"] or {}).get("causes", [])]
                failure = (event["failureMetadata"] or {}).get("description") or "".join(causes)
            case "RunSuccessEvent":
                break
            case "RunFailureEvent" | "RunCanceledEvent":
                raise CapprovError(failure or event["message"])
    return result
