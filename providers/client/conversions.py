"""Converts between the host's dataclasses and the supervisor's messages."""

from collections.abc import Sequence

from seamkit.capabilities.grant import Grant, Layout
from seamkit.capabilities.provider import CopyVolume, Place
from seamkit.capabilities.settings import Limits, Protection
from seamkit.providers.client.decoding import ProtocolError, decode
from seamkit.providers.portable.protocol.messages.supervisor import (
    AccountMessage,
    CopyVolumeMessage,
    GrantMessage,
    LimitsMessage,
    OpenReply,
    PlaceMessage,
)

MAX_PATH_COUNT = 100_000


def _build_volume_message(volume: CopyVolume) -> CopyVolumeMessage:
    return CopyVolumeMessage(
        path=volume.path, link_path=volume.link_path, is_cached=volume.is_cached
    )


def build_place_message(place: Place) -> PlaceMessage:
    return PlaceMessage(
        copy_volume=_build_volume_message(place.copy_volume) if place.copy_volume else None,
        masks_by_ownership=place.masks_by_ownership,
        directory=place.directory,
        is_shared=place.shared,
        host_directory=place.host_directory,
        repository_directories=list(place.repository),
        user=place.user,
        is_container=place.container,
        enforces=sorted(place.enforces),
        state_directory=place.scratch,
    )


def build_limits_message(limits: Limits) -> LimitsMessage:
    return LimitsMessage(
        memory=limits.memory or None, cpus=limits.cpus or None, processes=limits.processes or None
    )


def build_grant_message(grant: Grant, proxy_port: int | None) -> GrantMessage:
    account = None
    if grant.account:
        ids = list(grant.account.ids)
        account = AccountMessage(name=grant.account.name, ids=ids, home=grant.home)
    return GrantMessage(
        compartment=grant.compartment_name,
        read=list(grant.read),
        write=list(grant.write),
        private=list(grant.private),
        home=grant.home,
        tmp=grant.tmp,
        denies=[rule.to_message() for rule in grant.denies],
        account=account,
        proxy_port=proxy_port,
    )


def build_layout(reply: OpenReply, place: Place) -> Layout:
    """Combine what the worker found in the target with what the provider knows of it."""
    git_code_paths = [*_check_path_count(reply["git_code_paths"]), *place.git_code]
    return Layout(
        workspace=reply["workspace"],
        user_home=reply["user_home"],
        compartments_directory=reply["compartments_directory"],
        shell=reply["shell"],
        system_paths=_check_path_count(reply["system_paths"]),
        git_directories=_check_path_count(reply["repository_directories"]),
        git_code_paths=tuple(dict.fromkeys(git_code_paths)),
        has_private_tmp=reply["has_private_tmp"],
        has_shared_tmp=not (reply["has_private_tmp"] or place.container),
        git_objects_directory=reply["git_objects_directory"],
        env={**reply["env"], **place.env},
        real_paths=reply["real_paths"],
        enforced=frozenset(decode(list[Protection], reply["enforced"])),
        host_directory=place.host_directory,
        is_private=not place.shared and not place.directory,
        mounted_paths=tuple(f"{reply['workspace']}/{path}" for path in reply["in_place_paths"]),
    )


def _check_path_count(paths: Sequence[str]) -> tuple[str, ...]:
    if len(paths) > MAX_PATH_COUNT:
        raise ProtocolError(f"{len(paths)} paths", f"at most {MAX_PATH_COUNT}")
    return tuple(paths)
