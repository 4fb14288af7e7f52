"""The supervisor's idle timeout."""

from unittest.mock import Mock

import pytest

from seamkit.providers.portable.protocol import frames
from seamkit.providers.worker.supervisor import event_loop


def test_the_duration_of_a_blocking_request_is_not_idle_time(monkeypatch):
    clock = Mock(return_value=0)
    monkeypatch.setattr(event_loop, "time", Mock(monotonic=clock))
    supervisor = Mock(idle_timeout=60, last_receive_time=0, pools={})
    supervisor.resources.has_lease_waiter.return_value = False
    supervisor._dispatch_request = lambda *_: clock.configure_mock(return_value=100)
    frame = Mock(kind=frames.CALL, compartment_id=frames.SUPERVISOR_ID)
    event_loop.Supervisor._handle_host_frames(supervisor, [frame])
    event_loop.Supervisor._run_periodic_tasks(supervisor)
    clock.return_value = 161
    with pytest.raises(SystemExit):
        event_loop.Supervisor._run_periodic_tasks(supervisor)
