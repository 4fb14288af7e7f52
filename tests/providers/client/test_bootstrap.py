from contextlib import aclosing

import pytest

from seamkit import Place, ProviderError, start_piped
from seamkit.providers.client.bootstrap import start_worker
from tests.support.waiting import wait_until


async def test_the_error_includes_the_output_of_a_target_that_closed_stdin_early(tmp_path):
    script = 'exec <&-; echo This account is closed; touch "$0"'
    link = await start_piped(["sh", "-c", script, str(tmp_path / "printed")], Place())
    async with aclosing(link):
        await wait_until((tmp_path / "printed").exists)
        with pytest.raises(ProviderError, match="This account is closed"):
            await start_worker(link)
