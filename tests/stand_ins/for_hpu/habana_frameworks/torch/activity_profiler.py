"""The bridge replaces torch's profiler and its activities, and traces the card only if asked for its own `HPU`."""

from enum import Enum

import torch
from stand_in import events

_ON_HOST = torch.profiler.ProfilerActivity.CPU
Activity = Enum("Activity", ["CPU", "CUDA", "HPU"])


class Profile(torch.profiler.profile):
    def __init__(self, *, activities=tuple(Activity), schedule=None, on_trace_ready=None, with_stack=False):
        self._traces_card = Activity.HPU in activities
        on_host = [_ON_HOST] if Activity.CPU in activities else []  # It does not know torch's own members.
        super().__init__(activities=on_host, schedule=schedule, on_trace_ready=on_trace_ready, with_stack=with_stack)

    def start_trace(self):
        if self._traces_card:
            events.append("trace")
        super().start_trace()


torch.profiler.profile, torch.profiler.ProfilerActivity = Profile, Activity
