import gzip
import hashlib
import io
import json
import os
import sys
import threading
from dataclasses import replace
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from docker import APIClient

from seamkit.capabilities.errors import ProviderError
from seamkit.providers.docker.daemon import Daemon
from seamkit.providers.docker.interpreter import MOUNTED_INTERPRETER_ARGV

BUSYBOX = "seamkit-test:busybox"


async def test_an_image_without_python_gets_a_read_only_mounted_interpreter(
    start_container, docker
):
    container = await start_container(replace(docker, image=BUSYBOX))
    assert "Read-only" in await container.run_shell("touch /.seamkit/python/a")


async def test_the_mounted_interpreter_is_the_hosts_by_default(start_container, docker):
    container = await start_container(replace(docker, image=BUSYBOX))
    argv = " ".join(MOUNTED_INTERPRETER_ARGV)
    assert await container.run_shell(f"{argv} -I -S -V") == f"Python {sys.version.split()[0]}"


async def test_the_mounted_interpreter_can_come_from_python_image(start_container, docker):
    container = await start_container(replace(docker, image=BUSYBOX, python_image=docker.image))
    assert "os.py" in await container.run_shell("ls /.seamkit/python/lib/python3.11")


async def test_a_python_that_lacks_a_required_module_is_skipped(start_container, derive_image):
    container = await start_container(derive_image("rm -r /usr/lib/python3.11/ctypes"))
    assert await container.run_shell("ls /.seamkit/python/bin") == "python3"


async def test_a_python_image_without_python_is_rejected_with_the_remedy(start_container, docker):
    with pytest.raises(ProviderError, match=r"no Python 3\.8.*provider\.python_image"):
        await start_container(replace(docker, image=BUSYBOX, python_image=BUSYBOX))


async def test_the_images_entrypoint_and_user_are_overridden(start_container, derive_image):
    provider = derive_image("true", 'ENTRYPOINT ["false"]', "USER nobody", "WORKDIR /srv")
    container = await start_container(provider, disposable=True)
    assert await container.run_shell("id -u; ls /.seamkit/python") == (
        "0\nls: cannot access '/.seamkit/python': No such file or directory"
    )
    assert container.link.place.user == "nobody"
    assert "CapEff:\t00000000a80425fb" in await container.run_shell("cat /proc/self/status")


async def test_setup_runs_once(start_container, derive_image, docker_api):
    provider = derive_image(
        "true", "WORKDIR /srv", setup=("date +%N > stamp", "yes & cp stamp /copy # done")
    )
    first, second = await start_container(provider), await start_container(provider)
    assert (await first.run_shell("cat /srv/stamp")).isdigit()
    assert await first.run_shell("cat /srv/stamp") == await second.run_shell("cat /copy")
    [summary] = docker_api.containers(filters={"name": first.launch.id})
    await first.close()
    await second.close()
    final_image = docker_api.inspect_image(summary["ImageID"])
    for image in (final_image["Id"], final_image["Parent"]):
        docker_api.remove_image(image, noprune=True)


@pytest.mark.parametrize("command_suffix", ["", "> /proc/1/fd/1", "; trap '' TERM; kill 0"])
async def test_a_failed_setup_shows_its_output(start_container, docker, command_suffix):
    with pytest.raises(ProviderError, match=r"(?s)exit code 3.*no such package"):
        await start_container(
            replace(docker, setup=(f"echo no such package {command_suffix}; exit 3",))
        )


async def test_a_setup_that_kills_its_shell_is_a_failure(start_container, docker):
    with pytest.raises(ProviderError, match=r"(?s)was killed.*so far"):
        await start_container(replace(docker, setup=("echo so far; kill -KILL 0",)))


async def test_a_missing_image_names_the_remedy(start_container, docker):
    with pytest.raises(ProviderError, match=r"no image absent:1.*provider\.pull"):
        await start_container(replace(docker, image="absent:1"))


@pytest.fixture(scope="module")
def registry(docker_api):
    """The address of a registry on loopback, whose only image is busybox as `tiny:1`."""
    container = docker_api.create_container(BUSYBOX)
    layer = b"".join(docker_api.export(container))
    docker_api.remove_container(container)
    blobs = {}

    def add_blob(kind, data):
        digest = f"sha256:{hashlib.sha256(data).hexdigest()}"
        blobs[digest] = data
        return {"mediaType": f"application/vnd.docker.{kind}", "size": len(data), "digest": digest}

    config = {
        "architecture": docker_api.inspect_image(BUSYBOX)["Architecture"],
        "os": "linux",
        "config": {"Env": [f"UNIQUE={os.urandom(4).hex()}"]},
        "rootfs": {"type": "layers", "diff_ids": [add_blob("", layer)["digest"]]},
    }
    manifest = {
        "schemaVersion": 2,
        "mediaType": "application/vnd.docker.distribution.manifest.v2+json",
        "config": add_blob("container.image.v1+json", json.dumps(config).encode()),
        "layers": [add_blob("image.rootfs.diff.tar.gzip", gzip.compress(layer, 1))],
    }
    blobs[""] = b"{}"
    blobs["1"] = json.dumps(manifest).encode()
    add_blob("", blobs["1"])

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            body = blobs.get(self.path.rpartition("/")[2])
            self.send_response(200 if body else 404)
            self.send_header("Content-Type", manifest["mediaType"] if body else "application/json")
            body = body or b'{"errors": [{"code": "MANIFEST_UNKNOWN", "message": "unknown"}]}'
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            (io.BytesIO() if self.command == "HEAD" else self.wfile).write(body)

        do_HEAD = do_GET

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield f"127.0.0.1:{server.server_port}"
        server.shutdown()


async def test_a_missing_image_is_pulled(start_container, docker, docker_api, registry):
    container = await start_container(replace(docker, image=f"{registry}/tiny:1", pull="missing"))
    assert await container.run_shell("readlink /bin/sh") == "busybox"
    await container.close()
    docker_api.remove_image(f"{registry}/tiny:1")


async def test_a_failed_pull_names_the_image_and_the_remedy(start_container, docker, registry):
    with pytest.raises(ProviderError, match=r"Cannot pull the image .*tiny:2.*docker login"):
        await start_container(replace(docker, image=f"{registry}/tiny:2", pull="missing"))


async def test_a_pull_error_is_detected_without_the_deprecated_error_field(
    start_container, docker, monkeypatch
):
    events = [{"status": "Downloading", "id": "a"}, {"errorDetail": {"message": "no space"}}]
    monkeypatch.setattr(APIClient, "pull", lambda *_, **__: events)
    with pytest.raises(ProviderError, match=r"Cannot pull the image .*: no space"):
        await start_container(replace(docker, pull="always"))


async def test_every_started_container_specifies_the_platform(
    start_container, derive_image, docker, docker_api, monkeypatch
):
    """In the containerd image store, one id covers every platform of an image."""
    architecture = docker_api.inspect_image(docker.image)["Architecture"]
    provider = derive_image(
        "rm -r /usr/lib/python3.11/ctypes", setup=("true",), platform=f"linux/{architecture}"
    )
    platforms, inspected, create, get = set(), [], Daemon.create_container, APIClient.get

    def record_create(daemon, name, config, platform=None):
        if config["Entrypoint"] != ["unused"]:
            platforms.add(platform)
        return create(daemon, name, config, platform)

    def record_get(api, url, **options):
        if url.endswith(f"/images/{provider.image}/json"):
            inspected.append(json.loads(options["params"]["platform"]))
        return get(api, url, **options)

    monkeypatch.setattr(Daemon, "create_container", record_create)
    monkeypatch.setattr(APIClient, "get", record_get)
    container = await start_container(provider)
    [summary] = docker_api.containers(filters={"name": container.launch.id})
    await container.close()
    docker_api.remove_image(summary["ImageID"], noprune=True)
    assert platforms == {provider.platform}
    assert inspected == [{"os": "linux", "architecture": architecture}]
