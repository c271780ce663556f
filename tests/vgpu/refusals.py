"""Try what CUDA refuses during a capture. tests/test_vgpu.py runs this in a process of its own, because some versions
of torch never recover from a capture that failed."""

import torch

x, pageable = torch.ones(4, device="cuda"), torch.ones(4)
earlier = torch.cuda.current_stream().record_event()
CASES = {
    "item": lambda: x.sum().item(),
    "nonzero": x.nonzero,
    "a mask": lambda: x[x > 0],
    "a device sync": torch.cuda.synchronize,
    "a stream sync": lambda: torch.cuda.current_stream().synchronize(),
    "an event query": earlier.query,
    "a query of a captured event": lambda: torch.cuda.current_stream().record_event().query(),
    "a pageable copy": lambda: x.copy_(pageable, non_blocking=True),
    "a wait for uncaptured work": earlier.wait,
    "a wait by the legacy stream": lambda: torch.cuda.default_stream().wait_stream(torch.cuda.current_stream()),
    "a fork that is not joined": lambda: fork(torch.cuda.Stream()),
}


def fork(side):
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        x.neg_()


def attempt(name, work, stream):
    graph = torch.cuda.CUDAGraph()
    try:
        with torch.cuda.stream(stream):
            graph.capture_begin(capture_error_mode="thread_local")
            try:
                x.add_(1)
                work()
            finally:
                graph.capture_end()
    except RuntimeError as error:
        print(f"refused {name}: {str(error.__context__ or error).splitlines()[0]}")
    else:
        print(f"captured {name}")
    torch.cuda.synchronize()


attempt("the legacy stream", x.neg, torch.cuda.default_stream())
for case in CASES.items():
    attempt(*case, torch.cuda.Stream())
print(x.tolist())
