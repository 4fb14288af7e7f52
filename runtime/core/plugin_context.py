"""Creates a compartment, an enforcer and a `Context` from a manifest, on one deployment."""

import itertools
import os
from collections.abc import Mapping, Sequence
from contextlib import AsyncExitStack
from dataclasses import dataclass, replace

from seamkit.capabilities.context import Context
from seamkit.capabilities.grant import Grant, Layout
from seamkit.capabilities.manifest import Manifest
from seamkit.capabilities.settings import Limits
from seamkit.core.deployment import Deployment
from seamkit.policies.enforcer import PolicyEnforcer, SandboxEnforcement
from seamkit.policies.paths import get_outermost_paths, intersect_roots
from seamkit.policies.policy import Policy
from seamkit.policies.rules import hosts
from seamkit.policies.rules.hosts import HostPattern
from seamkit.providers.client.compartment import Compartment, start_compartment
from seamkit.providers.client.tasks import run_shielded
from seamkit.providers.llm.routes import Routes
from seamkit.providers.local import Local
from seamkit.providers.portable.paths import is_within_any
from seamkit.providers.seams.launcher import CommandLauncher

_compartment_ids = itertools.count(1)


@dataclass(frozen=True, slots=True)
class PluginContext:
    """A plugin's `Context`, with the host objects that implement it."""

    deployment: Deployment
    compartment: Compartment
    enforcer: PolicyEnforcer
    context: Context

    @property
    def grant(self) -> Grant:
        return self.enforcer.evaluator.grant

    def create_launcher(self) -> CommandLauncher:
        """Return a launcher for the plugin's own process, which has no command timeout."""
        return self.deployment.create_launcher(
            self.compartment, self.grant, self.enforcer, Limits()
        )


class ContextFactory:
    def __init__(
        self, deployment: Deployment, enforcement: SandboxEnforcement, routes: Routes
    ) -> None:
        self.deployment, self.enforcement, self.routes = deployment, enforcement, routes
        self._host_factory: ContextFactory | None = None
        """Has a second, local deployment. The first `create_on_host` opens it."""

    def create_in_main_compartment(
        self, manifest: Manifest | None, secrets: Mapping[str, str]
    ) -> PluginContext:
        """Create the context of a built-in plugin or, if `manifest` is None, of direct calls."""
        compartment = self.deployment.main_compartment
        grant = self.deployment.policy.create_grant(compartment.layout, manifest, secrets=secrets)
        return self._create_context(compartment, grant, compartment.layout, manifest, None)

    async def create_in_new_compartment(
        self,
        exit_stack: AsyncExitStack,
        manifest: Manifest,
        secrets: Mapping[str, str],
        *,
        code_paths: Sequence[str] = (),
        parent_grant: Grant | None = None,
        token_account: str | None = None,
    ) -> PluginContext:
        """Create a context in a compartment that `exit_stack` closes.

        `code_paths` are always readable. The rest of the grant is limited to `parent_grant`.
        Model tokens are charged to the plugin `token_account`, by default the manifest's.
        """
        worker_client, policy = self.deployment.worker_client, self.deployment.policy
        layout = await worker_client.resolve_paths(policy.get_literal_paths(manifest))
        name = f"plugin-{next(_compartment_ids)}-{os.urandom(2).hex()}"
        grant = policy.create_grant(
            layout, manifest, compartment_name=name, secrets=secrets, code_paths=code_paths
        )
        if parent_grant:
            grant = _intersect_grants(grant, parent_grant, code_paths)
        compartment = await start_compartment(worker_client, grant)
        exit_stack.push_async_callback(compartment.aclose)
        return self._create_context(compartment, grant, layout, manifest, token_account)

    async def create_on_host(
        self,
        exit_stack: AsyncExitStack,
        manifest: Manifest,
        secrets: Mapping[str, str],
        code_paths: Sequence[str],
    ) -> PluginContext:
        """Create a context on the host, for a sandbox whose provider is not local.

        Allowed paths outside the workspace refer to the target, so they are not granted.
        """
        factory = self._host_factory = self._host_factory or await self._open_host_factory()
        main = factory.deployment.main_compartment
        paths = (main.layout.workspace, *main.layout.git_directories)
        parent_grant = replace(main.grant, read=(*paths, *main.layout.system_paths), write=paths)
        return await factory.create_in_new_compartment(
            exit_stack, manifest, secrets, code_paths=code_paths, parent_grant=parent_grant
        )

    def take_notices(self) -> tuple[str, ...]:
        """Return and clear the pending notices of both deployments."""
        notices = self.deployment.worker_client.drain_notices()
        return notices + self._host_factory.take_notices() if self._host_factory else notices

    async def aclose(self) -> None:
        """Close the deployment that `create_on_host` opened, if any."""
        host_factory, self._host_factory = self._host_factory, None
        if host_factory:
            await host_factory.deployment.aclose()

    def _create_context(
        self,
        compartment: Compartment,
        grant: Grant,
        layout: Layout,
        manifest: Manifest | None,
        token_account: str | None,
    ) -> PluginContext:
        deployment = self.deployment
        enforcer = self.enforcement.create_enforcer(
            grant, layout, manifest, deployment.worker_client.exempt_paths
        )
        if deployment.workspace_sync:
            home, record_event = (
                deployment.main_compartment.grant.home,
                self.enforcement.record_sync_event,
            )
            deployment.workspace_sync.reporter.set_recorder(
                lambda event: record_event(layout.workspace, home, *event)
            )
        llm = self.routes.create_llm(
            enforcer, deployment.config.policy.limits.tokens, token_account
        )
        context = deployment.create_context(compartment, grant, enforcer, llm)
        return PluginContext(deployment, compartment, enforcer, context)

    async def _open_host_factory(self) -> ContextFactory:
        config, policy = self.deployment.config, self.deployment.policy
        workspace = self.deployment.host_workspace
        # `disposable`, `unenforced` and `limits` describe the target, and do not apply to the host.
        settings = replace(config.policy, disposable=False, unenforced=frozenset(), limits=Limits())
        host_policy = Policy(settings, workspace, (), policy.hidden_files)
        host_policy.read_only_files = policy.read_only_files
        env = replace(config.env, set={})
        provider = Local(mount=self.deployment.worker_client.place.shared)
        config = replace(config, provider=provider, policy=settings, ttl=None, env=env)
        deployment = Deployment(config, host_policy, os.urandom(8).hex(), workspace)
        try:
            await deployment.open()
        except BaseException:
            await run_shielded(deployment.aclose)
            raise
        return ContextFactory(deployment, self.enforcement, self.routes)


def _intersect_grants(grant: Grant, parent: Grant, code_paths: Sequence[str]) -> Grant:
    write = get_outermost_paths(intersect_roots(grant.write, parent.write))
    read = intersect_roots((*grant.read, *grant.write), (*parent.read, *parent.write))
    host_patterns = hosts.intersect_patterns(
        [HostPattern.parse(host) for host in grant.hosts],
        [HostPattern.parse(host) for host in parent.hosts],
    )
    return replace(
        grant,
        read=tuple(
            path for path in dict.fromkeys((*read, *code_paths)) if not is_within_any(path, write)
        ),
        write=write,
        hosts=tuple(dict.fromkeys(map(str, host_patterns))),
    )
