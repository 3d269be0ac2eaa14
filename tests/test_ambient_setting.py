"""The setting of models that have no node."""

import asyncio
from concurrent.futures import ThreadPoolExecutor

from comfyui_amd_kernels.dispatch.scope import Setting, ambient_setting, current_scope, renew_ambient_scope


def test_prompts_that_take_turns_keep_their_own():
    async def prompt(enabled, turns):
        seen = []
        with ambient_setting(Setting(enabled)):
            for _ in range(turns):
                await asyncio.sleep(0)
                seen.append(current_scope().setting.enabled)
                renew_ambient_scope()
                with ThreadPoolExecutor() as other_gpu:
                    seen.append(other_gpu.submit(current_scope).result().setting.enabled)
        return seen

    async def both():
        return await asyncio.gather(prompt(False, 3), prompt(True, 2))

    assert asyncio.run(both()) == [[False] * 6, [True] * 4] and current_scope().setting == Setting()
