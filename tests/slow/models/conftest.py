import pytest


@pytest.fixture(autouse=True)
def seeded_on_one_thread(torch):
    """On tensors this small, other threads only spin."""
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    with torch.random.fork_rng():
        torch.manual_seed(0)
        yield
    torch.set_num_threads(before)
