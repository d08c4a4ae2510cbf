from router.lab.workloads.words import text_of
from tests.rig.connectors import Cluster
from tests.rig.stack import chat


async def test_a_body_that_a_helper_parses_is_split_with_its_fields_intact(
    stack, tokenizer, encoder
):
    cluster = Cluster(stack, tokenizer, encoder)
    pair = await cluster.replica("prefill"), await cluster.replica("decode")
    router = await cluster.router(pair, lease_s=60)
    body = chat(text_of(1, 600), padding="x" * 400_000, max_tokens=None)
    assert (await router.post(body)).status == 200
    assert body.items() <= pair[1].bodies[0].items()
    assert all(pair[0].params + pair[1].params) and len(pair[0].bodies) == 1
