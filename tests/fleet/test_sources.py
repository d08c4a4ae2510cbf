from router.config.settings import Settings
from router.fleet.fleet import Fleet
from router.fleet.metrics_page import parse_metrics
from router.fleet.server import Endpoint
from router.routing.placement import Placer
from router.routing.policies import Tuning


def new_fleet(**settings):
    return Fleet(Settings(**settings), Placer("warm", Tuning()), lambda: 0.0)


def test_a_pull_names_the_port_of_the_holders_engine():
    fleet = new_fleet()
    fleet.set_endpoints("replicas", [Endpoint("a", "http://10.0.0.7:8000")])
    server = fleet.servers["a"]
    page = "".join(f'vllm:num_requests_running{{engine="{n}"}} 0\n' for n in (4, 5))
    server.note_metrics(parse_metrics(page), 0)
    source = fleet.sources.pull_params(server, server.replicas[1])["remote_kv_source"]
    assert (source["remote_host"], source["remote_port"]) == ("10.0.0.7", 5715)


def test_a_pod_in_two_services_is_a_prefiller_whichever_answers_first():
    for roles in (("prefill", "both"), ("both", "prefill")):
        fleet = new_fleet()
        for role in roles:
            fleet.set_endpoints(role, [Endpoint("a", "http://a", role=role)])
        assert fleet.servers["a"].endpoint.role == "prefill"


def test_clients_parameters_are_removed_before_the_first_prefiller_is_found():
    fleet = new_fleet(prefill_dns=["prefill:8000"])
    fleet.catalog.set_hidden(True)
    assert {model.transfers_by for model in fleet.models.values()} == {"router"}
