"""The Hugging Face Hub and wandb on loopback, for the real clients to talk to.

This follows what the clients ask for, not the real servers' code. Always give a client `Services.environment`:
it makes this server their proxy as well, and as a proxy it refuses everything.
"""

import gzip
import hashlib
import json
import re
import threading
import time
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import parse_qs, unquote, urlsplit

import pandas as pd

COMMIT = "c0" * 20
API_KEY = "7" * 40
_REPO = r"(?P<repo>[^/]+/[^/]+)"


@dataclass
class WandbRun:
    """What the server has received for one run."""

    fields: dict = field(default_factory=dict)  # displayName, groupName, project, jobType, tags, ...
    config: dict = field(default_factory=dict)
    history: list = field(default_factory=list)
    exit_codes: list = field(default_factory=list)
    summary: dict = field(default_factory=dict)

    def series(self, key):
        return {row["step"]: row[key] for row in self.history if key in row}


class Services(ThreadingHTTPServer):
    """`repos/<owner>/<name>/` holds the files of a Hub repository."""

    def __init__(self, repos):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.repos, self.url = Path(repos), f"http://127.0.0.1:{self.server_port}"
        self.runs = {}  # by wandb id
        self.views = []  # the specification of each saved workspace
        self.hub_requests = []
        self.trouble = {}  # by a part of its path, what one Hub request meets: a status, or seconds (a float) of delay
        own = ("HF_ENDPOINT", "WANDB_X_STATS_COREWEAVE_METADATA_BASE_URL")
        self.environment = {
            **dict.fromkeys((*own, "http_proxy", "https_proxy", "HTTP_PROXY", "HTTPS_PROXY"), self.url),
            **dict.fromkeys(("no_proxy", "NO_PROXY"), "127.0.0.1,localhost"),
            "HF_HUB_DISABLE_TELEMETRY": "1",
            "HF_UPDATE_DOWNLOAD_COUNTS": "0",
            "WANDB_ERROR_REPORTING": "false",
        }

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=[0.05], daemon=True).start()
        return self

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def handle_error(self, request, client_address):
        """Clients that are killed drop their connections, which is no news."""

    def runs_of(self, job_type):
        return [run for run in self.runs.values() if run.fields.get("jobType") == job_type]

    def publish_parquet(self, repo, config, shards_by_split):
        """A data set as the Hub's converter lays it out: numbered parquet shards, and a card that names them."""
        root = self.repos / repo
        (root / config).mkdir(parents=True)
        files = [{"split": split, "path": f"{config}/{split}-*"} for split in shards_by_split]
        (root / "README.md").write_text(
            f"---\nconfigs: {json.dumps([{'config_name': config, 'data_files': files}])}\n---\n"
        )
        for split, shards in shards_by_split.items():
            for number, texts in enumerate(shards):
                name = f"{split}-{number:05}-of-{len(shards):05}.parquet"
                pd.DataFrame({"text": texts}).to_parquet(root / config / name)

    def publish_wikitext(self, text_by_split):
        """A row is a line with its line end, or empty where the line is blank."""
        rows = {
            split: [[line + "\n" if line.strip() else "" for line in text.splitlines()]]
            for split, text in text_by_split.items()
        }
        self.publish_parquet("Salesforce/wikitext", "wikitext-2-raw-v1", rows)


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def log_message(self, *_):
        pass

    def answer(self):
        body, url = self.read_body(), urlsplit(self.path)
        path = unquote(url.path)
        if self.command == "CONNECT" or url.netloc:
            status, content, headers = 403, b"", {}
        elif path.endswith(("/graphql", "/file_stream")) or self.command == "PUT":
            status, content, headers = 200, self.wandb(path, body), {}
        else:
            status, content, headers = self.hub(path, parse_qs(url.query) | parse_qs(body.decode()))
        if not isinstance(content, bytes):
            content, headers = json.dumps(content).encode(), headers | {"Content-Type": "application/json"}
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(content)}).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(b"" if self.command == "HEAD" else content)

    do_GET = do_HEAD = do_POST = do_PUT = do_CONNECT = answer

    def read_body(self):
        parts = [self.rfile.read(int(self.headers.get("Content-Length", 0)))]
        while self.headers.get("Transfer-Encoding") == "chunked" and (len(parts) == 1 or parts[-1]):
            parts.append(self.rfile.read(int(self.rfile.readline(), 16)))
            self.rfile.readline()
        body = b"".join(parts)
        return gzip.decompress(body) if self.headers.get("Content-Encoding") == "gzip" else body

    def hub(self, path, query):
        api = re.fullmatch(rf"/api/datasets/{_REPO}(?:/(?P<call>revision|tree|paths-info)/[^/]+/?(?P<file>.*))?", path)
        asked = api or re.fullmatch(rf"(?:/datasets)?/{_REPO}/resolve/[^/]+/(?P<file>.+)", path)
        if not asked:
            return 404, b"", {}
        self.server.hub_requests.append(path)
        trouble = self.server.trouble.pop(next((part for part in self.server.trouble if part in path), ""), 0.0)
        if isinstance(trouble, int):
            return trouble, {"error": "not now"}, {"Retry-After": 0, "RateLimit": '"api";r=0;t=0'}
        time.sleep(trouble)
        root = self.server.repos / asked["repo"]
        target = root / (asked["file"] or "")
        if not root.is_dir():
            return 401, {"error": "Invalid username or password."}, {}  # the Hub does not say what is private
        if not (target.is_dir() if api else target.is_file()):
            return 404, b"", {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": COMMIT}
        return (200, self.listing(api["call"], root, target, query), {}) if api else self.download(target.read_bytes())

    def listing(self, call, root, folder, query):
        if call == "paths-info":
            paths = [root / name for name in query.get("paths", []) if (root / name).exists()]
        else:
            shallow = call == "tree" and query.get("recursive", [""])[0].lower() != "true"
            paths = sorted(folder.glob("*" if shallow else "**/*"))
        entries = [
            {"path": str(p.relative_to(root)), "type": "file" if p.is_file() else "directory"}
            | {"size": p.stat().st_size, "oid": COMMIT}
            for p in paths
        ]
        if call in ("tree", "paths-info"):
            return entries
        files = [{"rfilename": entry["path"]} for entry in entries if entry["type"] == "file"]
        return {"id": f"{root.parent.name}/{root.name}", "sha": COMMIT, "siblings": files}

    def download(self, data):
        headers = {"X-Repo-Commit": COMMIT, "ETag": f'"{hashlib.sha1(data).hexdigest()}"', "Accept-Ranges": "bytes"}
        if "Range" not in self.headers:
            return 200, data, headers
        first, last = self.headers["Range"].removeprefix("bytes=").split("-")
        part = data[int(first) : int(last or len(data)) + 1]
        return 206, part, headers | {"Content-Range": f"bytes {first}-{int(first) + len(part) - 1}/{len(data)}"}

    def wandb(self, path, body):
        if self.command == "PUT":
            return b""
        request, runs = json.loads(body), self.server.runs
        if path.endswith("/file_stream"):
            run = runs[path.split("/")[-2]]
            if lines := request.get("files", {}).get("wandb-history.jsonl"):
                run.history[lines["offset"] :] = map(json.loads, lines["content"])  # a wrong offset overwrites rows
            if lines := request.get("files", {}).get("wandb-summary.json"):
                run.summary = json.loads(lines["content"][-1])
            if request.get("complete"):
                run.exit_codes.append(request["exitcode"])
            return {"exitcode": None, "limits": {}}
        return {"data": self.graphql(request["query"], request.get("variables") or {}, runs)}

    def graphql(self, query, given, runs):
        def bucket(name):
            run = runs[name]
            return {
                "id": name,
                "name": name,
                "displayName": run.fields.get("displayName"),
                "sweepName": run.fields.get("sweep"),
                "project": {"id": "1", "name": run.fields.get("project"), "entity": {"id": "1", "name": "team"}},
                "config": json.dumps({key: {"value": value} for key, value in run.config.items()}),
                "wandbConfig": json.dumps({"t": {}}),
                "summaryMetrics": json.dumps(run.history[-1] if run.history else {}),
                "historyTail": json.dumps([json.dumps(row) for row in run.history[-1:]]),
                "eventsTail": "[]",
                **{"historyLineCount": len(run.history), "eventsLineCount": 0, "logLineCount": 0},
            }

        if "upsertBucket" in query:
            name = given.get("name") or given["id"]
            run = runs.setdefault(name, WandbRun())
            run.fields |= {key: value for key, value in given.items() if value is not None}
            run.config |= {key: entry["value"] for key, entry in json.loads(given.get("config") or "{}").items()}
            return {"upsertBucket": {"bucket": bucket(name), "inserted": True}}
        if "query Runs(" in query:
            nodes = [
                bucket(name)
                | {"jobType": run.fields.get("jobType"), "summaryMetrics": json.dumps(run.summary), "state": "finished"}
                for name, run in runs.items()
                if run.fields.get("project") == given["project"]
            ]
            page = {"edges": [{"node": node, "cursor": node["id"]} for node in nodes], "pageInfo": {}}
            return {"project": {"runCount": len(nodes), "runs": page} if nodes else None}
        if "upsertView" in query:
            self.server.views.append(json.loads(given["spec"]))
            view = {"id": "1", "name": given["name"], "updatedAt": "2026-01-01T00:00:00"}
            return {"upsertView": {"view": view, "inserted": True}}
        if "RunResumeStatus" in query:
            return {"model": {"id": "1", "bucket": bucket(given["name"]) if given["name"] in runs else None}}
        if "createRunFiles" in query:
            files = [{"name": name, "uploadUrl": f"{self.server.url}/upload"} for name in given["files"]]
            return {"createRunFiles": {"runID": "1", "uploadHeaders": [], "files": files}}
        if "createArtifact(" in query:  # a table is an artifact; one that is there already needs no upload
            artifact = {"id": "1", "state": "COMMITTED", "artifactSequence": {"latestArtifact": None}}
            return {"createArtifact": {"artifact": artifact}}
        if "query ArtifactType" in query:
            return {"project": None}
        if "stopped" in query:
            return {"project": {"run": {"stopped": False}}}
        viewer = {"id": "1", "entity": "team", "username": "user", "flags": "{}", "teams": {"edges": []}}
        return {"viewer": viewer, "serverInfo": {"features": []}}
