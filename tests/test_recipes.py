"""Run the recipes in docs/ with the real external programs, in a temporary home directory."""

import http.client
import imaplib
import json
import mailbox
import os
import random
import re
import runpy
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path
from types import SimpleNamespace

import pytest

from naive_bayes import NaiveBayes, NaiveBayesError, Verdict, mail_text
from tests.helpers import (
    ROOT,
    SPAM_TEXT,
    build_message,
    build_multipart,
    find_doc_examples,
    fit_model,
    generate_documents,
    get_file_mode,
    read_saved_counts,
    requires_posix,
    run_command,
    write_files,
)

INBOX, JUNK, TRASH = Path("Maildir"), Path("Maildir/.Junk"), Path("Maildir/.Trash")
PROBABLE = Path("Maildir/.Probable")
MAIL_MODEL = Path(".spam-model.json")
SPOOL = Path(".spam-spool")
DOVECOT_PIPE_TIMEOUT_SECONDS = 10
FORGED_HEADER = "X-Naive-Bayes: spam; p=1.000"
ENVELOPE_LINE = b"From a@example.com Mon Jan  5 10:41:21 2026\n"
HAM_BODY = "ok, see you at home later. I'll bring the milk\n"


def require_program(program):
    return pytest.mark.skipif(not shutil.which(program), reason=f"needs {program}")


parametrize_delivery_agents = pytest.mark.parametrize(
    "agent", [pytest.param(agent, marks=require_program(agent)) for agent in ("procmail", "maildrop")]
)
parametrize_message_formats = pytest.mark.parametrize(
    "envelope, newline",
    [(b"", b"\n"), (ENVELOPE_LINE, b"\n"), (b"", b"\r\n")],
    ids=["lf", "lf_with_envelope", "crlf"],  # procmail parses an entire CRLF message as headers.
)


def find_code_block(language, substring="", python=sys.executable):
    """Return the only code block in language that contains substring, with "python3" replaced by python."""
    [block] = (block for block in find_doc_examples(language) if substring in block)
    return block.replace("python3", python)


def run_shell(command):
    """Run command with sh in a minimal cron-like environment, and return its stdout."""
    environment = {"HOME": os.getcwd(), "PATH": os.defpath}
    return subprocess.run(["sh", "-c", command], env=environment, check=True, capture_output=True).stdout


def install_script(path, text):
    write_files({path: text})
    os.chmod(path, 0o755)


def wait_until(predicate, timeout_seconds=60):
    deadline = time.monotonic() + timeout_seconds
    while not predicate():
        assert time.monotonic() < deadline, f"timed out after {timeout_seconds} seconds"
        time.sleep(0.05)


def list_spooled_messages():
    return sorted(SPOOL.glob("[!.]*"))


def wait_until_spool_is_empty():
    wait_until(lambda: not list_spooled_messages())


def set_up_home(python=sys.executable):
    """Install the scripts and Maildirs of docs/mail.md in the working directory, without training."""
    write_files({"bin/naive_bayes.py": (ROOT / "naive_bayes.py").read_bytes()})
    install_script("bin/learn-mail", find_code_block("shell", "naive_bayes learn", python))
    install_script("bin/learn-spool", find_code_block("shell", "flock"))
    install_script("bin/learn-folders", find_code_block("shell", "find ~/Maildir"))
    for directory in INBOX, JUNK, TRASH:
        mailbox.Maildir(directory)


@pytest.fixture
def mail_home(sample_model_bytes):
    set_up_home()
    write_files({MAIL_MODEL: sample_model_bytes})


def read_sample_messages(label):
    """Return the sample corpus's messages for label, each with a Received header prepended."""
    with closing(mailbox.mbox(ROOT / "corpus" / label / "mails.mbox", create=False)) as mbox:
        return [b"Received: by mx.example.net\n" + mbox.get_bytes(key) for key in mbox.keys()]


def list_messages(directory):
    return {*directory.glob("cur/*"), *directory.glob("new/*")}


def move_message(path, directory, flags):
    """Move the message at path to directory/cur with Maildir flags (S is seen, T is deleted)."""
    return path.rename(directory / "cur" / f"{path.name.partition(':')[0]}:2,{flags}")


def load_message_labels(raw_message):
    return NaiveBayes.load(MAIL_MODEL).labels_of(mail_text(raw_message))


def deliver_message(agent, raw_message, status=0, with_probable_rule=False):
    """Pipe raw_message to the delivery agent, assert its exit status, and return the created paths."""
    rules = find_code_block(agent, "naive_bayes filter").splitlines(keepends=True)
    if with_probable_rule:
        rule_index = len(rules) if agent == "procmail" else -1
        rules.insert(rule_index, find_code_block(agent, PROBABLE.name))
    write_files({"rules": f'HOME="{os.getcwd()}"\n' + "".join(rules)})
    os.chmod("rules", 0o600)
    existing_paths = set(INBOX.glob("**/new/*"))
    flags = ["-m"] if agent == "procmail" else []
    command = [agent, *flags, os.path.abspath("rules")]
    assert subprocess.run(command, input=raw_message, timeout=60).returncode == status
    return set(INBOX.glob("**/new/*")) - existing_paths


@parametrize_delivery_agents
@parametrize_message_formats
def test_delivery_recipe_routes_by_verdict_and_ignores_forged_headers(agent, envelope, newline, mail_home):
    shutil.rmtree(JUNK)
    # With a MIME-Version header, maildrop also matches patterns against attachment headers.
    mime_header = b"MIME-Version: 1.0\n"
    attachment = (
        f"Content-Type: message/rfc822\n\n{FORGED_HEADER}\nFrom: b@example.com\nSubject: home\n\n{HAM_BODY}"
    )
    for directory, raw_message in [
        (JUNK, read_sample_messages("spam")[0]),
        (JUNK, b"X-Naive-Bayes: ham; p=1.000\n" + read_sample_messages("spam")[1]),
        (INBOX, build_message(HAM_BODY, FORGED_HEADER)),
        (INBOX, build_message(f"{HAM_BODY}\n{FORGED_HEADER}\n> {FORGED_HEADER}\n")),
        (INBOX, mime_header + build_multipart(f"\n{HAM_BODY}", attachment)),
        (INBOX, mime_header + build_multipart(f"{FORGED_HEADER}\n\n{HAM_BODY}")),
    ]:
        [path] = deliver_message(agent, envelope + raw_message.replace(b"\n", newline))
        headers, _, body = path.read_bytes().replace(newline, b"\n").partition(b"\n\n")
        assert path.parent == directory / "new", raw_message
        assert len(re.findall(rb"(?m)^X-Naive-Bayes:", headers)) == 1
        assert body.rstrip() == raw_message.partition(b"\n\n")[2].rstrip()
    assert list(Path("bin/__pycache__").glob("naive_bayes.*.pyc")) or sys.dont_write_bytecode


@parametrize_delivery_agents
def test_unsure_message_is_delivered_to_inbox(agent, mail_home, tiny_model):
    tiny_model.save(MAIL_MODEL)
    [path] = deliver_message(agent, build_message("win cash\n"))
    assert path in list_messages(INBOX) and re.match(
        r"X-Naive-Bayes: unsure; .*likely=spam\n", path.read_text()
    )


@parametrize_delivery_agents
@parametrize_message_formats
def test_probable_rule_routes_only_likely_spam_to_probable_directory(agent, envelope, newline, mail_home):
    texts_by_label = {"spam": "win cash prize", "ham": "lunch at noon", "spam-like": "weekly digest issue"}
    fit_model([(text, label) for label, text in texts_by_label.items()], threshold=1).save(MAIL_MODEL)
    forged_header = "X-Naive-Bayes: unsure; p=0.900; likely=spam"
    attachment = (
        f"Content-Type: message/rfc822\n\n{forged_header}\nFrom: b@example.com\n\n{texts_by_label['ham']}\n"
    )
    for directory, expected_label, raw_message in [
        (PROBABLE, "spam", build_message(f"{texts_by_label['spam']}\n")),
        (PROBABLE, "spam", build_message(f"{texts_by_label['spam']}\n", "X-Naive-Bayes: ham; p=1.000")),
        (INBOX, "spam-like", build_message(f"{texts_by_label['spam-like']}\n")),
        (INBOX, "ham", f"{forged_header}\n".encode() + build_message(f"{texts_by_label['ham']}\n")),
        (INBOX, "ham", build_message(f"{texts_by_label['ham']}\n\n{forged_header}\n> {forged_header}\n")),
        (INBOX, "ham", b"MIME-Version: 1.0\n" + build_multipart(f"\n{texts_by_label['ham']}", attachment)),
        (
            INBOX,
            "ham",
            b"MIME-Version: 1.0\n" + build_multipart(f"{forged_header}\n\n{texts_by_label['ham']}"),
        ),
    ]:
        [path] = deliver_message(
            agent, envelope + raw_message.replace(b"\n", newline), with_probable_rule=True
        )
        assert re.search("X-Naive-Bayes: unsure; p=.{5}; likely=(.*)", path.read_text())[1] == expected_label
        assert path.parent == directory / "new", raw_message


@parametrize_delivery_agents
def test_probable_directory_excludes_confident_messages_and_is_not_learned(agent, mail_home):
    for label, directory in ("spam", JUNK), ("ham", INBOX):
        [path] = deliver_message(agent, read_sample_messages(label)[0], with_probable_rule=True)
        assert (
            path.parent == directory / "new" and b"X-Naive-Bayes: %s;" % label.encode() in path.read_bytes()
        )
        path.unlink()

    fit_model([("win cash prize", "spam"), ("lunch at noon", "ham")], threshold=1).save(MAIL_MODEL)
    raw_message = build_message("win cash prize\n", "Message-ID: <probable@example.com>")
    [path] = deliver_message(agent, raw_message, with_probable_rule=True)
    assert path in list_messages(PROBABLE)
    path = move_message(path, PROBABLE, "S")
    assert run_nightly_job() == b"" and load_message_labels(raw_message) == []
    move_message(path, JUNK, "S")
    assert run_nightly_job() == b"" and load_message_labels(raw_message) == ["spam"]


@parametrize_delivery_agents
@pytest.mark.parametrize("missing_path", [MAIL_MODEL, "bin/naive_bayes.py"], ids=["model", "module"])
def test_delivery_is_deferred_when_model_or_module_is_missing(agent, missing_path, mail_home):
    os.remove(missing_path)
    assert not deliver_message(agent, build_message(HAM_BODY), status=75)


@parametrize_delivery_agents
def test_recipes_do_not_import_from_working_directory(agent, mail_home):
    write_files(
        {
            directory / name: "raise SystemExit(9)"
            for directory in (Path(), INBOX)
            for name in ("json.py", "re.py")
        }
    )
    [path] = deliver_message(agent, read_sample_messages("spam")[0])
    run_shell(f"~/bin/learn-mail spam <'{path}'")


def run_nightly_job():
    """Run the documented crontab command, and return its stdout."""
    return run_shell(find_code_block("crontab").split(maxsplit=5)[5])


@parametrize_delivery_agents
def test_nightly_job_tracks_message_moves_across_runs(agent):
    set_up_home()
    pending_messages = {label: read_sample_messages(label) for label in ("ham", "spam")}
    directories = {"ham": INBOX, "spam": JUNK}
    expected_labels = {}
    for label, directory in directories.items():
        for number in range(50):
            raw_message = pending_messages[label].pop()
            write_files({directory / f"cur/{label}{number}:2,S": raw_message})
            expected_labels[raw_message] = label
    run_shell(find_code_block("console", "train spam=~/Maildir"))

    def receive_message(label, directory, flags):
        raw_message = pending_messages[label].pop()
        [path] = deliver_message(agent, raw_message)
        return raw_message, move_message(path, directory, flags)

    def simulate_day():
        """Receive ham and spam, run the nightly job, and assert that the model matches expected_labels."""
        for label, flags in [("ham", "S"), ("spam", ""), ("ham", "RS"), ("spam", "S")]:
            raw_message, _ = receive_message(label, directories[label], flags)
            expected_labels[raw_message] = label
        assert run_nightly_job() == b""
        model = NaiveBayes.load(MAIL_MODEL)
        assert model.summary().documents == Counter(expected_labels.values())
        assert all(
            model.labels_of(mail_text(raw_message)) == [label]
            for raw_message, label in expected_labels.items()
        )

    # These spam messages are unread or deleted, so the job must not learn them as ham.
    unread_spam, unread_path = receive_message("spam", INBOX, "")
    receive_message("spam", INBOX, "ST")
    receive_message("spam", TRASH, "S")
    write_files(
        {
            INBOX / "new/1": pending_messages["spam"].pop(),
            INBOX / "cur/2,S=512:2,": pending_messages["spam"].pop(),
        }
    )
    # These two messages are in the wrong directory during the first nightly job.
    false_positive, false_positive_path = receive_message("ham", JUNK, "")
    false_negative, false_negative_path = receive_message("spam", INBOX, "S")
    expected_labels.update({false_positive: "spam", false_negative: "ham"})
    simulate_day()

    move_message(unread_path, JUNK, "")
    move_message(false_negative_path, JUNK, "S")
    move_message(false_positive_path, INBOX, "S")
    expected_labels.update({unread_spam: "spam", false_negative: "spam", false_positive: "ham"})
    simulate_day()

    original_bytes = MAIL_MODEL.read_bytes()
    for directory in JUNK, INBOX:
        for path in list_messages(directory):
            move_message(path, TRASH, "S")
        assert run_nightly_job() == b""
        assert MAIL_MODEL.read_bytes() == original_bytes
    simulate_day()


@requires_posix
def test_nightly_job_reports_corrupt_model(mail_home):
    write_files({MAIL_MODEL: "damaged"})
    assert MAIL_MODEL.name.encode() in run_nightly_job()


# All Dovecot processes run as one unprivileged user, and listen only on Unix sockets in its home directory.
DOVECOT_CONFIG = """
base_dir = {home}/run
state_dir = {home}/run
log_path = /dev/stderr
protocols = imap
ssl = no
default_login_user = {user}
default_internal_user = {user}
default_internal_group = {group}
first_valid_uid = 1
service anvil {{
  chroot =
}}
service imap-login {{
  chroot =
  inet_listener imap {{
    port = 0
  }}
  unix_listener {home}/imap {{
    mode = 0600
  }}
}}
"""
# Maps each Dovecot version to its specific settings and a keyword that identifies its recipe.
DOVECOT_VERSIONS = {
    "2.3": (
        """
mail_location = maildir:~/Maildir
passdb {{
  driver = static
  args = password=secret
}}
userdb {{
  driver = static
  args = uid={user} gid={group} home={home}
}}
""",
        "imapsieve_mailbox1",
    ),
    "2.4": (
        """
dovecot_config_version = 2.4.0
dovecot_storage_version = 2.4.0
mail_driver = maildir
mail_path = ~/Maildir
mail_home = {home}
mail_uid = {user}
mail_gid = {group}
passdb static {{
  password = secret
}}
""",
        "sieve_script",
    ),
}


class UnixSocketImapClient(imaplib.IMAP4):
    """An IMAP client whose host is the path of a Unix socket."""

    def _create_socket(self, timeout):
        connection = socket.socket(socket.AF_UNIX)
        connection.settimeout(timeout)
        while connection.connect_ex(self.host):  # Retry until the server is listening.
            timeout -= 0.05
            assert timeout > 0, f"timed out connecting to {self.host}"
            time.sleep(0.05)
        return connection


@contextmanager
def run_background_process(command, **options):
    """Start command, yield its Popen object, and terminate the process on exit."""
    with subprocess.Popen(command, **options) as process:
        try:
            yield process
        finally:
            process.terminate()


@pytest.fixture
def imap_client(sample_model_bytes, monkeypatch):
    """Start a temporary Dovecot server with the documented settings, and yield a logged-in client."""
    dovecot = shutil.which("dovecot", path=os.environ["PATH"] + ":/usr/sbin")
    if not (dovecot and shutil.which("sievec")):
        pytest.skip("needs Dovecot, with IMAP and Sieve")
    version = subprocess.check_output([dovecot, "--version"], text=True)[:3]
    if version not in DOVECOT_VERSIONS:
        pytest.skip(f"there is no recipe for Dovecot {version}")
    settings, block_keyword = DOVECOT_VERSIONS[version]
    import grp
    import pwd

    # Dovecot does not access mail as root, so root runs it as "nobody". That user cannot access tmp_path,
    # and may be unable to execute sys.executable.
    if os.getuid() == 0:
        user = pwd.getpwnam("nobody")
        python = "python3"
        credentials = {"user": user.pw_uid, "group": user.pw_gid, "extra_groups": []}
    else:
        user = pwd.getpwuid(os.getuid())
        python = sys.executable
        credentials = {}
    with tempfile.TemporaryDirectory() as home:
        monkeypatch.chdir(home)
        set_up_home(python)
        group = grp.getgrgid(user.pw_gid).gr_name
        config = (settings + DOVECOT_CONFIG).format(home=home, user=user.pw_name, group=group)
        config += find_code_block("dovecot", block_keyword).replace("/etc/dovecot", home)
        write_files(
            {
                MAIL_MODEL: sample_model_bytes,
                "dovecot.conf": config,
                "learn/drag.sieve": find_code_block("sieve"),
            }
        )
        install_script("learn/spool-mail", find_code_block("shell", "setsid"))
        for path in [home, *Path(home).rglob("*")]:
            os.chown(path, user.pw_uid, user.pw_gid)
        subprocess.run(["sievec", "-c", "dovecot.conf", "learn/drag.sieve"], check=True, **credentials)
        with run_background_process([dovecot, "-F", "-c", f"{home}/dovecot.conf"], **credentials):
            with UnixSocketImapClient(f"{home}/imap", timeout=60) as client:
                client.login("reader", "secret")
                yield client


def test_imap_move_updates_message_label(imap_client):
    raw_message = build_message("Caf\xe9 at nine?\nFrom there we walk.\n", "Message-ID: <drag@example.com>")
    original_counts = Counter(NaiveBayes.load(MAIL_MODEL).summary().documents)
    imap_client.create("Archive")
    imap_client.append("INBOX", None, None, raw_message)
    source = "INBOX"
    for target, expected_labels in [
        ("Trash", []),
        ("INBOX", []),
        ("Junk", ["spam"]),
        ("INBOX", ["ham"]),
        ("Junk", ["spam"]),
        ("Archive", ["ham"]),
        ("Junk", ["spam"]),
        ("Trash", ["spam"]),
        ("Junk", ["spam"]),
    ]:
        assert imap_client.select(source) == ("OK", [b"1"])
        assert imap_client.uid("MOVE", "1:*", target)[0] == "OK"
        imap_client.noop()  # The server responds only after the Sieve script has finished.
        wait_until_spool_is_empty()
        assert load_message_labels(raw_message) == expected_labels, f"from {source} to {target}"
        source = target
    assert run_nightly_job() == b""  # The message on disk is already indexed, so it is not recounted.
    assert NaiveBayes.load(MAIL_MODEL).summary().documents == original_counts + Counter(spam=1)


def test_imap_append_is_learned_only_for_junk(imap_client):
    raw_message = build_message("Cheap watches, today only\n", "Message-ID: <append@example.com>")
    original_counts = Counter(NaiveBayes.load(MAIL_MODEL).summary().documents)
    for target, expected_labels in ("INBOX", []), ("Trash", []), ("Junk", ["spam"]), ("INBOX", ["spam"]):
        assert imap_client.append(target, None, None, raw_message)[0] == "OK"
        imap_client.noop()
        wait_until_spool_is_empty()
        assert load_message_labels(raw_message) == expected_labels, target
    assert run_nightly_job() == b""
    assert NaiveBayes.load(MAIL_MODEL).summary().documents == original_counts + Counter(spam=1)


def test_imap_corrections_survive_lock_held_beyond_dovecot_timeout(imap_client):
    spam_message = build_message("Cheap watches, today only\n", "Message-ID: <spam@example.com>")
    ham_message = build_message(HAM_BODY, "Message-ID: <ham@example.com>")
    with NaiveBayes.lock(MAIL_MODEL):
        # The ham message moves twice. Both are then deleted, so only the spool has the corrections.
        imap_client.append("Junk", None, None, ham_message)
        imap_client.select("Junk")
        assert imap_client.uid("MOVE", "1:*", "INBOX")[0] == "OK"
        imap_client.append("Junk", None, None, spam_message)
        imap_client.noop()
        for path in list_messages(INBOX) | list_messages(JUNK):
            path.unlink()
        time.sleep(DOVECOT_PIPE_TIMEOUT_SECONDS + 1)
        spooled_paths = list_spooled_messages()
        assert [path.suffix for path in spooled_paths] == [".spam", ".ham", ".spam"]
        assert get_file_mode(SPOOL) == 0o700
        assert {get_file_mode(path) for path in spooled_paths} == {0o600}
        assert load_message_labels(spam_message) == []
    wait_until_spool_is_empty()
    assert load_message_labels(spam_message) == ["spam"]
    assert load_message_labels(ham_message) == ["ham"]


@require_program("flock")
def test_nightly_job_learns_remaining_spooled_messages_in_order(mail_home):
    raw_message = build_message(HAM_BODY, "Message-ID: <spooled@example.com>")
    write_files({SPOOL / "1.7.spam": raw_message, SPOOL / "2.5.ham": raw_message})
    assert run_nightly_job() == b""
    assert load_message_labels(raw_message) == ["ham"]
    assert not list_spooled_messages()


@require_program("flock")
def test_nightly_job_keeps_and_reports_unreadable_spooled_message_and_learns_others(mail_home):
    spooled_message, junk_message = read_sample_messages("spam")[:2]
    write_files(
        {
            SPOOL / "1.7.spam": b"\xff is not UTF-8",
            SPOOL / "2.7.spam": spooled_message,
            JUNK / "cur/1:2,S": junk_message,
        }
    )
    assert b"1.7.spam" in run_nightly_job()
    assert list_spooled_messages() == [SPOOL / "1.7.spam"]
    assert load_message_labels(spooled_message) == load_message_labels(junk_message) == ["spam"]


def drain_terminal(master_descriptor):
    """Read master_descriptor until the pseudoterminal closes, which raises OSError on Linux."""
    with suppress(OSError), open(master_descriptor, "rb") as output:
        output.read()


@require_program("mutt")
def test_mutt_macros_learn_and_move_message(mail_home):
    raw_message = build_message(
        "Caf=E9 at nine?\n", "Message-ID: <m@example.com>", "Content-Transfer-Encoding: quoted-printable"
    )
    write_files(
        {
            INBOX / "cur/1:2,S": raw_message,
            "muttrc": "set delete pipe_decode folder=~/Maildir\n" + find_code_block("muttrc"),
        }
    )
    environment = {"HOME": os.getcwd(), "PATH": os.environ["PATH"], "TERM": "vt100"}
    for key, source, target, label in ("S", INBOX, JUNK, "spam"), ("H", JUNK, INBOX, "ham"):
        master_descriptor, slave_descriptor = os.openpty()
        command = ["mutt", "-n", "-F", "muttrc", "-f", source, "-e", f"push {key}<quit>"]
        with ThreadPoolExecutor() as pool, open(slave_descriptor):
            pool.submit(drain_terminal, master_descriptor)
            subprocess.run(
                command,
                stdin=slave_descriptor,
                stdout=slave_descriptor,
                env=environment,
                check=True,
                timeout=60,
            )
        [path] = list_messages(target)
        assert not list_messages(source)
        assert load_message_labels(path.read_bytes()) == load_message_labels(raw_message) == [label]


# Each worker listens on a separate port, so that a test can address a specific worker.
WSGI_WORKER_SCRIPT = """
from wsgiref.simple_server import make_server
from moderation import application
server = make_server("127.0.0.1", 0, application)
print(server.server_port, flush=True)
server.serve_forever()
"""


@pytest.fixture
def moderation_service(checkout, monkeypatch):
    """Create the model, module and MODERATOR_TOKEN of the service in docs/comment-moderation.md."""
    run_command(*find_code_block("console", "train corpus/ -m comments.json", "python").split()[2:])
    write_files({"moderation.py": find_code_block("python", "wsgi")})
    monkeypatch.setenv("MODERATOR_TOKEN", "secret")


@pytest.fixture
def worker_ports(moderation_service):
    """Run the moderation service in three wsgiref processes, and yield their ports."""
    command = [sys.executable, "-c", WSGI_WORKER_SCRIPT]
    with ExitStack() as stack:
        servers = [
            stack.enter_context(run_background_process(command, stdout=subprocess.PIPE)) for _ in range(3)
        ]
        yield [int(server.stdout.readline()) for server in servers]


@pytest.fixture
def gunicorn_port(moderation_service):
    """Run the moderation service under gunicorn, and yield its port."""
    pytest.importorskip("gunicorn")
    # Newer gunicorn versions create a control socket in HOME or XDG_RUNTIME_DIR, so redirect both.
    environment = {**os.environ, "HOME": os.getcwd(), "XDG_RUNTIME_DIR": os.getcwd()}
    with socket.create_server(("127.0.0.1", 0)) as listener:
        command = [sys.executable, "-m", "gunicorn", "-w", "2", "-b", f"fd://{listener.fileno()}"]
        with run_background_process(
            [*command, "moderation:application"], pass_fds=[listener.fileno()], env=environment
        ):
            yield listener.getsockname()[1]


def send_post(port, path, comment, token="secret", status=200, **headers):
    with closing(http.client.HTTPConnection("127.0.0.1", port, timeout=60)) as connection:
        connection.request("POST", path, comment, {"Authorization": f"Bearer {token}", **headers})
        response = connection.getresponse()
        assert response.status == status
        return response.read().decode()


def test_concurrent_moderation_updates_reach_all_workers(worker_ports):
    def collect_verdicts(comment):
        return {send_post(port, "/check", comment) for port in worker_ports}

    def submit_decision(index):
        comment, label = decisions[index]
        port = worker_ports[index % len(worker_ports)]
        send_post(port, "/check", comment)  # Read concurrently with other workers' writes.
        return send_post(port, "/approve" if label == "ham" else "/remove", comment)

    *decisions, (spam_comment, _) = generate_documents({"ham": 30, "spam": 31}, label_word_rate=1)
    random.Random(0).shuffle(decisions)
    ham_comment = generate_documents({"ham": 1}, label_word_rate=1, seed=1)[0][0]
    original_counts = Counter(NaiveBayes.load("comments.json").summary().documents)
    # These requests also make each worker cache the initial model.
    assert collect_verdicts(ham_comment) == collect_verdicts(spam_comment) == {"review"}
    with ThreadPoolExecutor(6) as pool:
        assert set(pool.map(submit_decision, range(60))) == {"learned"}
    assert NaiveBayes.load("comments.json").summary().documents == original_counts + Counter(ham=30, spam=30)
    assert (collect_verdicts(ham_comment), collect_verdicts(spam_comment)) == ({"publish"}, {"hide"})


def test_service_rejects_unauthorized_and_invalid_requests(worker_ports):
    original_bytes = Path("comments.json").read_bytes()
    for token in "", "secre", "s\xe9cret":
        send_post(worker_ports[0], "/remove", b"hello", token, status=403)
    for content_length in "-1", "many", "100000", "9" * 5000, "", "0":
        send_post(worker_ports[0], "/remove", b"", status=400, **{"Content-Length": content_length})
    send_post(worker_ports[0], "/other", b"hello", status=404)
    assert send_post(worker_ports[0], "/check", b"\xff\xfe") == "review"
    assert Path("comments.json").read_bytes() == original_bytes


def test_chunked_request_body_is_read_completely_up_to_size_limit(gunicorn_port):
    def iter_chunks(body, chunk_size=7):
        """Split body into an iterator, which http.client sends with chunked transfer encoding."""
        return (body[start : start + chunk_size] for start in range(0, len(body), chunk_size))

    assert send_post(gunicorn_port, "/check", iter_chunks(SPAM_TEXT.encode())) == "hide"
    assert send_post(gunicorn_port, "/check", SPAM_TEXT) == "hide"
    comment = "Un caf\xe9 \xe0 c\xf4t\xe9 du lyc\xe9e"
    max_size_body = comment.encode().rjust(99_999)
    for body in iter_chunks(comment.encode(), 1), iter_chunks(max_size_body, 4096), max_size_body:
        original_counts = read_saved_counts(NaiveBayes.load("comments.json"))
        assert send_post(gunicorn_port, "/approve", body) == "learned"
        assert read_saved_counts(NaiveBayes.load("comments.json").forget(comment, "ham")) == original_counts

    original_bytes = Path("comments.json").read_bytes()
    for path in "/check", "/remove":
        for body in iter_chunks(max_size_body + b"!", 4096), iter_chunks(b""), iter_chunks(b" \r\n"), b"":
            send_post(gunicorn_port, path, body, status=400)
    assert Path("comments.json").read_bytes() == original_bytes


def send_raw_post(port, path, request_suffix, shutdown_write):
    """Send a request with one sendall(), and return the status code, or "" if there is no response.

    request_suffix contains the remaining headers and the body. shutdown_write half-closes the socket.
    """
    with socket.create_connection(("127.0.0.1", port), timeout=20) as connection:
        connection.sendall(
            f"POST {path} HTTP/1.1\r\nHost: x\r\nAuthorization: Bearer secret\r\n{request_suffix}".encode()
        )
        if shutdown_write:
            connection.shutdown(socket.SHUT_WR)
        with connection.makefile("rb") as response:
            return response.readline()[9:12].decode()


@pytest.mark.parametrize("path", ["/check", "/remove"])
def test_incomplete_request_body_is_neither_classified_nor_learned(path, gunicorn_port, worker_ports):
    original_bytes = Path("comments.json").read_bytes()
    chunked_request = "Transfer-Encoding: chunked\r\n\r\n8\r\nwin cash\r\n"
    for port in gunicorn_port, worker_ports[0]:
        assert send_raw_post(port, path, "Content-Length: 50\r\n\r\nwin cash", shutdown_write=True) == "400"
        assert send_raw_post(port, path, "\r\n", shutdown_write=False) == "400"
        # gunicorn raises and handles its own exception for a truncated chunked body.
        for truncated_request in chunked_request, chunked_request + "8\r\nnow":
            assert send_raw_post(port, path, truncated_request, shutdown_write=True) in ("", "400", "500")
    # wsgiref does not decode chunked bodies, so the service must reject them without blocking.
    assert send_raw_post(worker_ports[0], path, chunked_request + "0\r\n\r\n", shutdown_write=False) == "400"
    assert Path("comments.json").read_bytes() == original_bytes


def test_learning_only_spam_reports_causes_false_positives(sample_model_bytes):
    # 70% of the words come from a site-specific vocabulary that both labels share.
    comments = generate_documents({"ham": 140, "spam": 40}, label_word_rate=0.3)
    held_out_ham = [text for text, _ in comments[:100]]
    training_documents = comments[100:]
    random.Random(0).shuffle(training_documents)

    def count_false_positives(labels):
        model = NaiveBayes.from_bytes(sample_model_bytes)
        for comment, label in training_documents:
            if label in labels:
                model.learn(comment, label)
        return sum(
            verdict.label == "spam" and not verdict.unsure for verdict in map(model.classify, held_out_ham)
        )

    assert count_false_positives({"spam"}) > 50
    assert count_false_positives({"spam", "ham"}) < 5


# The worker blocks until EOF on stdin, so that a test can start several workers concurrently.
TICKET_WORKER_SCRIPT = """
import json, sys
from router import assign, route
for number, subject, body, team in json.load(sys.stdin):
    route(number, subject, body)
    assign(number, subject, body, team)
"""


@pytest.fixture
def router(checkout):
    write_files({"router.py": find_code_block("python", "sqlite3")})
    return SimpleNamespace(**runpy.run_path("router.py"))


def load_router_model(router):
    with router.connect_database() as database:
        return router.load_model(database)


def build_release_3_ticket_text(number, subject, body):
    """Return the text by which models from release 3's recipe identify a ticket."""
    one_line_subject = " ".join(subject.split())
    return f"subject: {one_line_subject}\nmessage-id: {number}\n\n{body}"


def test_concurrent_ticket_workers_lose_no_updates(router):
    def generate_tickets(count, seed):
        documents = generate_documents(
            dict.fromkeys(["billing", "login", "shipping"], count), label_word_rate=0.8, seed=seed
        )
        return [
            (1000 * seed + index, *text.split(" ", 1), team) for index, (text, team) in enumerate(documents)
        ]

    resolved_tickets = generate_tickets(30, seed=1)
    random.Random(0).shuffle(resolved_tickets)
    with ExitStack() as stack:
        command = [sys.executable, "-c", TICKET_WORKER_SCRIPT]
        processes = [
            stack.enter_context(run_background_process(command, stdin=subprocess.PIPE)) for _ in range(4)
        ]
        # Every worker also retries the first five tickets.
        for worker_index, process in enumerate(processes):
            process.stdin.write(json.dumps(resolved_tickets[worker_index::4] + resolved_tickets[:5]).encode())
            process.stdin.close()
        assert [process.wait(120) for process in processes] == [0] * 4
    model = load_router_model(router)
    assert model.summary().documents == {"billing": 30, "login": 30, "shipping": 30}
    for *ticket, team in resolved_tickets:
        assert model.labels_of(build_release_3_ticket_text(*ticket)) == [team]
    for number, subject, body, team in generate_tickets(3, seed=2):
        assert router.route(number, subject, body) == team
    assert router.route(7, "Parking", "Where may visitors leave their bicycles?") == "triage"


parametrize_ticket_subjects = pytest.mark.parametrize(
    "subject", ["Refund", "", "Refund\n\nplease", "Refund\r\nplease\u2028now\n"]
)


@parametrize_ticket_subjects
@pytest.mark.parametrize("number", [7, "OPS-7"])
@pytest.mark.parametrize("body", ["", "Order: 12\nI was charged twice.", "\n  Caf\xe9\r\n\n"])
def test_assign_builds_same_text_as_release_3(router, number, subject, body):
    router.assign(number, subject, body, "billing")
    # labels_of() compares a hash of the whole text.
    expected_text = build_release_3_ticket_text(number, subject, body)
    assert load_router_model(router).labels_of(expected_text) == ["billing"]


def test_route_classifies_text_without_ticket_number(router, monkeypatch):
    classified_texts = []

    def record_text(model, text):
        classified_texts.append(text)
        return Verdict("billing", 1.0, unsure=False)

    monkeypatch.setattr(NaiveBayes, "classify", record_text)
    assert router.route(7, "Refund", "I was charged twice.") == "billing"
    assert classified_texts == ["subject: Refund\n\nI was charged twice."]


@parametrize_ticket_subjects
def test_ticket_assignment_is_idempotent_and_reassignment_replaces_label(router, subject):
    ticket = 7, subject, "Order: 12\nI was charged twice."
    assert router.route(*ticket) == "triage"  # The database contains no model yet.

    router.assign(*ticket, "login")
    original_bytes = load_router_model(router).to_bytes()
    router.assign(*ticket, "login")
    assert load_router_model(router).to_bytes() == original_bytes
    router.assign(*ticket, "billing")
    assert load_router_model(router).summary().documents == {"billing": 1}
    router.assign(8, *ticket[1:], "billing")  # A different ticket ID with identical text.
    assert load_router_model(router).summary().documents == {"billing": 2}


def test_rejected_assignment_preserves_model_and_releases_database_lock(router):
    router.assign(1, "Refund", "I was charged twice.", "billing")
    with pytest.raises(NaiveBayesError):
        router.assign(1, "Refund", "I was charged twice.", None)
    router.assign(2, "Password", "I am locked out.", "login")
    assert load_router_model(router).summary().documents == {"billing": 1, "login": 1}
