"""What only the Hub can do to a publisher: refuse, fail, stall, and hold other people's files."""

import pytest
from huggingface_hub import constants, lfs, snapshot_download

from publisher import publish
from publisher.artifact.verification import verify_folder
from publisher.errors import RegistryError, VerificationError
from publisher.releaser import PublishError
from publisher.transport import ranged_download
from tests.hub import READ_TOKEN, WRITE_TOKEN, Hub
from tests.processes import Command

PUBLISH_ROUTES = ["refs", "auth_check", "create_repo", "commits", "branch", "tree", "preupload", "batch"]
PUBLISH_ROUTES += ["upload", "verify_upload", "validate_yaml", "commit", "tag", "resolve"]


def assert_released_once(site):
    assert site.refs.tags.keys() == {"fp32-cpu.r1"}
    assert [commit.title for commit in site.hub.repos["acme/demo"].history("fp32-cpu")[:-1]] == [
        "Release fp32-cpu.r1"
    ]
    assert site.served() == 1


def take_any_connection_for_slow(monkeypatch):
    for name, value in (("PART_SIZE", 100_000), ("FAST", 1e30), ("TRIAL_SECONDS", 0)):
        monkeypatch.setattr(ranged_download, name, value)


def test_a_repository_is_private_unless_public_is_said(hub_site, hub):
    hub_site.publish()
    hub_site.publish(2, public=True)
    hub_site.publish(recipe={"name": "open"}, public=True)
    assert {name: repo.private for name, repo in hub.repos.items()} == {"acme/demo": True, "acme/open": False}


def test_a_catalogues_visibility_is_for_its_own_namespace(hub_site, hub):
    hub_site.write_recipe()
    hub_site.write_catalog(visibility="public")
    publish(), publish(to="hf://nightly")
    assert {name: repo.private for name, repo in hub.repos.items()} == {
        "acme/demo": False,
        "nightly/demo": True,
    }


@pytest.mark.parametrize("exists", [False, True])
@pytest.mark.parametrize(
    "token", [READ_TOKEN, "", "hf_wrongButSecret", "hf_with\x01controlSecret", "hf_éSecret"]
)
def test_write_access_is_checked_before_the_build_and_no_token_is_shown(hub_site, monkeypatch, token, exists):
    if exists:
        hub_site.hub.create("acme/demo")
    monkeypatch.setenv("HF_TOKEN", token)
    output = hub_site.run("publish", hub_site.write_recipe(), "--to", "hf://acme", status=1).output

    assert hub_site.built == []
    assert "token" in output
    assert "Secret" not in output
    assert READ_TOKEN not in output


def test_no_token_or_signed_address_is_shown_while_retrying(hub_site, hub):
    hub.inject("upload", 503), hub.inject("commit", 400)
    command = Command("publish", hub_site.write_recipe(), "--to", "hf://acme", HF_HUB_VERBOSITY="info")
    assert command.wait() == 1
    assert "503" in command.output
    assert WRITE_TOKEN not in command.output
    assert Hub.signature not in command.output


def test_a_repositorys_own_files_card_and_tags_are_kept(hub_site, hub):
    own = {"README.md": b"My card", ".gitignore": b"*.pb\n*.json\n", "model.safetensors": b"mine"}
    commit = hub.seed("acme/demo", own)
    hub.repos["acme/demo"].tags["fp32-cpu.r1"] = commit

    assert hub_site.publish().release == 2
    assert {path: hub.read("acme/demo", path) for path in own} == own
    assert hub.repos["acme/demo"].tags["fp32-cpu.r1"] == commit
    assert hub_site.served() == 1

    hub_site.run("overview", "recipe.yaml", "--to", "hf://acme", "--replace-card")
    assert b"fp32-cpu" in hub.read("acme/demo", "README.md")
    hub.seed("acme/demo", {"README.md": b"Edited"})
    hub_site.publish(2)
    assert hub.read("acme/demo", "README.md") == b"Edited"


def test_someone_elses_branch_is_refused_before_the_build(hub_site, hub):
    commit = hub.seed("acme/demo", {"mine.bin": b"mine"}, branch="fp32-cpu")
    with pytest.raises(PublishError, match="branch fp32-cpu that publisher did not make"):
        hub_site.publish()
    assert (hub_site.built, hub_site.refs.branches["fp32-cpu"]) == ([], commit)


def test_the_plain_client_gets_the_artifact_by_revision(hub_site, tmp_path):
    hub_site.publish()
    snapshot_download("acme/demo", revision="fp32-cpu.r1", local_dir=tmp_path / "plain")
    assert verify_folder(tmp_path / "plain").differences == ()


@pytest.mark.parametrize("fault", ["lost", "cut", 429, 503])
def test_a_publish_outlasts_a_fault_on_every_route(hub_site, hub, fault):
    for route in PUBLISH_ROUTES:
        hub.inject(route, fault)
    assert hub_site.publish().status == "released"
    assert {request.route for request in hub.log} >= set(PUBLISH_ROUTES)
    assert_released_once(hub_site)


@pytest.mark.parametrize("route", ["refs", "commits", "tree", "upload", "commit", "tag"])
def test_a_stalled_request_is_given_up_and_repeated(hub_site, hub, monkeypatch, route):
    monkeypatch.setenv("PUBLISHER_TIMEOUT", "0.3")
    hub.inject(route, "stall")
    hub_site.publish()
    assert_released_once(hub_site)


def test_a_412_is_retried_with_no_second_upload(hub_site, hub):
    hub.inject("commit", 412, times=2)
    hub_site.publish()
    assert_released_once(hub_site)
    assert len({request.path for request in hub.requests("upload")}) == len(hub.requests("upload"))


def test_a_lost_reply_and_then_a_rivals_release_make_no_third(hub_site, hub):
    hub_site.publish(1)
    rival = hub_site.write_recipe(3, file="rival.yaml")
    stages = ["commit", "refs"]

    def fault(request):
        if stages and request.route == stages[0]:
            if stages.pop(0) == "commit":
                return "lost"
            hub.lock.release()
            Command("publish", rival, "--to", "hf://acme").wait()
            hub.lock.acquire()
        return None

    hub.fault = fault
    assert hub_site.publish(2).release == 2
    assert [hub_site.served(name) for name in (":fp32-cpu.r2", ":fp32-cpu.r3", "")] == [2, 3, 3]
    assert len(hub_site.refs.tags) == 3


def test_a_429_is_waited_out_for_as_long_as_it_asks(hub_site, hub, pauses):
    hub.rate_limit_wait = 120
    hub.inject("commit", 429)
    hub_site.publish()
    assert 120 <= max(pauses) <= 122


@pytest.mark.parametrize("route", ["upload", "commit", "tag"])
def test_a_lasting_outage_fails_clearly_and_a_rerun_finishes(hub_site, hub, route):
    hub.inject(route, 503, times=None)
    with pytest.raises(PublishError, match=r"503: Service Unavailable. Run the command again"):
        hub_site.publish()
    hub.fault = None

    assert hub_site.publish().status == "released"
    assert len(hub_site.built) == (1 if route == "tag" else 2)
    assert_released_once(hub_site)


def test_paged_listings_long_ids_parts_and_no_sha256(hub_site, hub):
    hub.page_size, hub.id_digits, hub.part_size, hub.hides_sha256 = 2, 64, 20_000, True
    for name in ("a", "b", "c"):
        hub.create(f"acme/{name}")
    for revision in (1, 2, 3):
        hub_site.publish(revision)
    hub_site.publish(3, ["fp32-cpu", "fp16-cuda"])
    hub_site.run("rollback", "acme/demo:fp32-cpu")

    assert (hub_site.served(), hub_site.served(":fp16-cuda")) == (2, 3)
    assert len(hub_site.json("list", "--from", "hf://acme")) == 2


def test_an_upload_hashes_nothing_again(hub_site, monkeypatch):
    monkeypatch.setattr(lfs, "sha_fileobj", None)
    assert hub_site.publish().status == "released"


@pytest.mark.parametrize("ignores_ranges", [False, True])
@pytest.mark.parametrize("fault", ["cut", "stall", "flip", 429, 503])
def test_a_pull_outlasts_a_fault(hub_site, hub, monkeypatch, fault, ignores_ranges):
    monkeypatch.setenv("FAKE_SIZE", "2500000")
    hub_site.publish()
    monkeypatch.setenv("PUBLISHER_TIMEOUT", "0.3")
    hub.ignores_ranges = ignores_ranges
    hub.fault = lambda request, seen=set(): (
        fault
        if request.route == "download" and not (request.path in seen or seen.add(request.path))
        else None
    )
    assert hub_site.revision_in(hub_site.pull(), [1]) == 1
    if fault == "cut" and not ignores_ranges:
        assert sum(request.status == 206 for request in hub.requests("download")) == 3


def test_a_byte_that_stays_wrong_is_refused_and_the_old_folder_kept(hub_site, hub):
    hub_site.publish(1), hub_site.pull(), hub_site.publish(2)
    hub.inject("download", "flip", times=None)
    with pytest.raises(VerificationError, match=r"changed: unet/weights.pb"):
        hub_site.pull()
    assert hub_site.revision_in("out") == 1


@pytest.mark.parametrize("fault", [403, 503, "cut"])
def test_an_earlier_copy_never_passes_for_current(hub_site, hub, fault):
    hub_site.publish(), hub_site.pull()
    hub.fault = lambda _: fault
    with pytest.raises(RegistryError, match="Cannot read acme/demo"):
        hub_site.pull()


def test_private_and_gated_repositories_say_what_to_do(hub_site, hub, monkeypatch):
    hub_site.publish()
    hub.repos["acme/demo"].gated = True
    with pytest.raises(RegistryError, match=r"gated. Accept its terms"):
        hub_site.pull()
    assert "is gated" in hub_site.run("list", "--from", "hf://acme").stderr
    monkeypatch.delenv("HF_TOKEN")
    with pytest.raises(RegistryError, match="If it is private, set HF_TOKEN"):
        hub_site.pull()


def test_the_hubs_offline_switch_means_an_offline_pull(hub_site, monkeypatch, notices):
    hub_site.publish(), hub_site.pull()
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    hub_site.pull()
    assert "Offline: using" in notices[-1]
    with pytest.raises(RegistryError, match="HF_HUB_OFFLINE is set"):
        hub_site.publish()


def test_a_rollback_commits_no_wrong_byte_and_moves_no_large_file(hub_site, hub, monkeypatch):
    monkeypatch.setenv("FAKE_SIZE", "17000000")
    hub_site.publish(1), hub_site.publish(2)
    hub.log.clear()
    flipped = []
    hub.fault = lambda request: (
        "flip" if request.path.endswith("README.md") and not (flipped or flipped.append(1)) else None
    )
    hub_site.run("rollback", "acme/demo:fp32-cpu")

    assert flipped
    assert hub.requests("download", "upload") == []
    assert hub_site.served(among=[1, 2]) == 1


@pytest.mark.parametrize(
    ("limit", "reason"),
    [
        ({"quota": 100_000}, "storage limit reached"),
        ({"commits_left": 0}, "retry this action in about 1 hour"),
    ],
)
def test_a_limit_keeps_the_hubs_reason_and_ends_the_builds(hub_site, hub, pauses, limit, reason):
    vars(hub).update(limit)
    first = hub_site.write_recipe(1, ["a", "b", "c"], "first.yaml")
    with pytest.raises(PublishError, match=reason) as raised:
        publish([first, hub_site.write_recipe(name="second")], to="hf://acme", free_disk=True)
    assert "HF_TOKEN" not in str(raised.value)
    assert [outcome.status for outcome in raised.value.outcomes] == ["failed"] * 4
    assert (hub_site.built, pauses) == (["demo:a"], [])


def test_spent_egress_keeps_the_hubs_reason(hub_site, hub):
    hub_site.publish()
    hub.egress_is_spent = True
    with pytest.raises(RegistryError, match="402: This account has used up its downloads"):
        hub_site.pull()


def test_the_client_does_not_sleep_out_a_long_wait_in_an_upload(hub_site, hub, pauses):
    hub.rate_limit_wait = 3000
    hub.inject("batch", 429, times=None)
    with pytest.raises(PublishError, match="429"):
        hub_site.publish()
    assert pauses == []


@pytest.mark.parametrize("fault", [503, "cut"])
@pytest.mark.parametrize(
    ("route", "attempts"), [("preupload", 6), ("batch", 6), ("upload", 6), ("commit", 8)]
)
def test_attempts_are_as_many_as_the_manual_says(hub_site, hub, route, attempts, fault):
    hub.inject(route, fault, times=None)
    with pytest.raises(PublishError):
        hub_site.publish()
    assert len(hub.requests(route)) == attempts


@pytest.mark.parametrize("lag", [1, 3, 1000])
def test_refs_that_lag_behind_lose_no_release(hub_site, hub, lag):
    for revision in (1, 2):
        hub.refs_lag = lag
        assert hub_site.publish(revision, ["fp32-cpu", "fp16-cuda"]).release == revision
        hub.refs_lag = 0
        hub.repos["acme/demo"].listed.clear()
    assert sorted(hub_site.refs.tags) == ["fp16-cuda.r1", "fp16-cuda.r2", "fp32-cpu.r1", "fp32-cpu.r2"]
    assert (hub_site.served(":fp32-cpu.r1"), hub_site.served()) == (1, 2)
    assert b"fp16-cuda" in hub.read("acme/demo", "README.md")


@pytest.mark.parametrize("kind", ["another server", "a token for one repository"])
def test_only_the_routes_of_git_and_lfs_are_needed(hub_site, hub, monkeypatch, kind):
    if kind == "another server":
        hub.missing_routes, hub.has_error_codes = {"auth_check", "validate_yaml"}, False
    else:
        hub.create("acme/demo")
        for route in ("auth_check", "validate_yaml", "create_repo", "models"):
            hub.inject(route, 403, times=None)
    hub_site.publish(1), hub_site.publish(2)
    hub_site.run("clean", "releases", "acme/demo", "--keep", 1, "--yes")
    assert (hub_site.served(), list(hub_site.refs.tags)) == (2, ["fp32-cpu.r2"])

    monkeypatch.setenv("HF_TOKEN", READ_TOKEN)
    with pytest.raises(PublishError, match="403"):
        hub_site.publish(3)
    assert len(hub_site.built) == 2


@pytest.mark.parametrize("fault", [None, "cut", 403, 503])
def test_a_large_file_comes_in_parts_that_ask_the_hub_nothing(hub_site, hub, monkeypatch, fault):
    monkeypatch.setenv("FAKE_SIZE", "3000000")
    take_any_connection_for_slow(monkeypatch)
    hub_site.publish()
    hub.log.clear()
    faults = iter([None] * 10 + [fault])
    hub.fault = lambda request: (
        None if request.headers.get("Range", "-").endswith("-") else next(faults, None)
    )
    assert hub_site.revision_in(hub_site.pull(), [1]) == 1

    assert sum(request.status == 206 for request in hub.requests("download")) > 45
    asked = [request for request in hub.requests("resolve") if request.path.endswith(".pb")]
    assert len(asked) == 3 + bool(fault)
    assert all(request.headers["X-HF-Download-Counter"] for request in asked)


def test_one_variant_among_many_costs_a_few_requests(hub_site, hub):
    tags, counts = [f"v{number}" for number in range(40)], []
    for published in (tags[:5], tags):
        hub_site.publish(1, published)
        hub.log.clear()
        hub_site.run(
            "publish",
            hub_site.write_recipe(1, published, card={"text": "New"}),
            "--to",
            "hf://acme",
            "--variant",
            "v3",
        )
        hub_site.run("pull", "acme/demo", "--auto", "--dry-run")
        hub_site.run("plan", "recipe.yaml", "--to", "hf://acme", "--variant", "v3")
        hub_site.run("retire", "acme/demo:" + published[-1], "--yes")
        counts.append(len(hub.log))
    assert counts[0] == counts[1]


def test_a_server_that_refuses_parts_gets_one_connection(hub_site, hub, monkeypatch):
    monkeypatch.setenv("FAKE_SIZE", "9000000")
    take_any_connection_for_slow(monkeypatch)
    hub_site.publish()
    hub.log.clear()
    hub.fault = lambda request: None if request.headers.get("Range", "-").endswith("-") else 403
    assert hub_site.revision_in(hub_site.pull(), [1]) == 1
    assert sum(request.path.endswith(".pb") for request in hub.requests("resolve")) == 3 * 4
