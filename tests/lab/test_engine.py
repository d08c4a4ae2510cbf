from router.lab.engine.scheduler import Engine, EngineSpec, Request


def request(name, prompt_tokens, output_tokens):
    blocks = range(1000 * name, 1000 * name + prompt_tokens // 16)
    return Request(blocks, prompt_tokens, output_tokens)


def test_requests_beyond_max_num_seqs_wait_for_a_slot():
    engine = Engine(EngineSpec(max_num_seqs=2))
    for name in range(3):
        engine.add(request(name, 100, 5 + name))
    step = engine.begin_step()
    assert (engine.running, len(engine.waiting)) == (2, 1)
    while not engine.end_step(step.repeats):
        step = engine.begin_step()
    assert len(engine.begin_step().admitted) == 1
