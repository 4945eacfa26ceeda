"""Which records arrive, and that the program's logging works as it does without capture."""

import sys

import pytest

from otel_sandbox._schema import ERROR, INFO, WARN


def bodies(records):
    return [record.body for record in records]


@pytest.mark.parametrize("env", [{}, {"PYTHONUNBUFFERED": "1"}], ids=["buffered", "unbuffered"])
def test_a_printed_record_arrives_once_structured_and_in_program_order(box, logged, unchanged, env):
    result = unchanged(
        """
        import subprocess
        logging.basicConfig(level="INFO", format="%(levelname)s|%(message)s")
        def work():
            logging.getLogger("app.db").info("got %d rows", 3, extra={"table": "t", "ids": [1, 2]})
        with sandbox.tool_call("query"):
            print("before", file=sys.stderr)
            work()
            subprocess.run("echo child >&2", shell=True)
            logging.warning("done")
            os.write(2, b"after\\n")
        """,
        env,
    )
    assert result.stderr == b"before\nINFO|got 3 rows\nchild\nWARNING|done\nafter\n"
    assert box.text() == ["before", "child", "after"]
    in_order = sorted(box.lines() + logged(), key=lambda record: record.uid)
    assert bodies(in_order) == ["before", "got 3 rows", "child", "done", "after"]
    record, call = logged()[0], box.call("query")
    assert (record.scope, record.severity, record.severity_text) == ("app.db", INFO, "INFO")
    assert (record.trace_id, record.span_id) == (call.trace_id, call.span_id)
    program = box.folder / "program.py"
    assert (
        "got %d rows" in program.read_text().splitlines()[record.attributes["code.line.number"] - 1]
    )
    assert (
        record.attributes.items()
        >= {
            "table": "t",
            "ids": [1, 2],
            "code.file.path": str(program),
            "code.function.name": "work",
            "thread.name": "MainThread",
            "sandbox.attribution": "context",
        }.items()
    )


def test_without_handlers_the_last_resort_prints_and_levels_decide(box, logged, unchanged):
    result = unchanged(
        """
        log = logging.getLogger("app")
        log.info("below the level")
        log.warning("printed")
        log.setLevel("INFO")
        log.info("wanted, and printed by nobody")
        library = logging.getLogger("library")
        library.addHandler(logging.NullHandler())
        library.error("from a library")
        assert not logging.root.handlers
        """
    )
    assert result.stderr == b"printed\n"
    assert {r.body: r.severity for r in logged()} == {
        "printed": WARN,
        "wanted, and printed by nobody": INFO,
        "from a library": ERROR,
    }
    assert box.text() == []


@pytest.mark.slow
def test_what_the_configuration_drops_or_keeps_private_is_not_sent(box, logged, unchanged):
    unchanged(
        """
        import logging.config
        old = logging.getLogger("old")
        def mask(record):
            record.msg = record.msg.replace("4111", "****")
            return "health" not in record.msg
        logging.config.dictConfig({
            "version": 1,
            "filters": {"mask": {"()": lambda: mask}},
            "handlers": {
                "out": {"class": "logging.StreamHandler", "stream": "ext://sys.stdout",
                        "level": "INFO", "filters": ["mask"]},
                "file": {"class": "logging.FileHandler", "filename": "audit.log"},
                "null": {"class": "logging.NullHandler"},
            },
            "root": {"level": "DEBUG", "handlers": ["out"]},
            "loggers": {
                "audit": {"handlers": ["file"], "propagate": False},
                "silenced": {"handlers": ["null"], "propagate": False},
                "server": {"handlers": ["out"], "propagate": False},
            },
        })
        old.error("from a disabled logger")
        logging.debug("below the handler's level")
        logging.info("health check")
        logging.info("card 4111")
        logging.getLogger("audit").error("for the file alone")
        logging.getLogger("silenced").error("for nobody")
        logging.getLogger("server").info("printed without propagating")
        filtered = logging.getLogger("filtered")
        filtered.addFilter(lambda record: False)
        filtered.error("dropped by the logger")
        logging.disable()
        logging.critical("disabled")
        """
    )
    assert bodies(logged()) == ["card ****", "printed without propagating"]
    assert box.text() == []


def test_a_record_that_a_filter_returns_in_place_of_another_is_the_one_sent(logged, unchanged):
    result = unchanged(
        """
        logging.basicConfig(format="%(message)s")
        mask = lambda record: logging.makeLogRecord({**vars(record), "msg": "masked"})
        logging.root.handlers[0].addFilter(mask)
        logging.warning("original")
        """
    )
    expected = "masked" if sys.version_info >= (3, 12) else "original"
    assert (result.stderr.decode(), bodies(logged())) == (f"{expected}\n", [expected])


def test_a_record_that_many_handlers_get_or_one_gets_twice_arrives_once(box, logged, unchanged):
    result = unchanged(
        """
        import io, logging.handlers
        kept = logging.handlers.MemoryHandler(100, target=logging.StreamHandler())
        own = open(1, "w", closefd=False)
        logging.basicConfig(format="%(message)s", handlers=[
            logging.FileHandler("app.log"), logging.StreamHandler(),
            logging.StreamHandler(own), kept,
        ])
        logging.warning("one")
        record = logging.makeLogRecord({"name": "x", "msg": "two", "levelno": 30})
        logging.root.handle(record)
        logging.root.handle(record)
        """
    )
    assert result.stdout == b"one\ntwo\ntwo\n"
    assert result.stderr == b"one\ntwo\ntwo\n" * 2
    assert (bodies(logged()), box.text()) == (["one", "two"], [])


@pytest.mark.slow
def test_a_record_for_a_file_or_a_redirected_stream_is_sent_and_stays_there(box, logged, unchanged):
    result = unchanged(
        """
        logging.basicConfig(format="%(message)s")
        saved = os.dup(2)
        with open("redirected", "w") as file:
            os.dup2(file.fileno(), 2)
        logging.warning("redirected")
        os.dup2(saved, 2)
        logging.basicConfig(filename="app.log", force=True)
        logging.warning("filed")
        """
    )
    assert (box.folder / "redirected").read_text() == "redirected\n"
    assert (result.stderr, bodies(logged())) == (b"", ["redirected", "filed"])


def test_a_handler_that_prints_in_pieces_gives_one_record(box, logged, unchanged):
    unchanged(
        """
        class Printing(logging.Handler):
            def emit(self, record):
                print("[", record.levelname, "]", record.getMessage(), flush=True)
                sys.stdout.buffer.write(b"----\\n")
        class OwnHandle(logging.Handler):
            def handle(self, record):
                print("own", record.getMessage(), flush=True)
        logging.basicConfig(handlers=[OwnHandle(), Printing()])
        sys.stdout.reconfigure(line_buffering=False, write_through=False)
        print("held by the text layer")
        logging.warning("hello")
        """
    )
    assert (bodies(logged()), box.text()) == (["hello"], ["held by the text layer"])


@pytest.mark.slow
@pytest.mark.parametrize("across_processes", [False, True])
def test_a_queued_record_keeps_its_span_and_exception(box, logged, unchanged, across_processes):
    result = unchanged(
        f"""
        import logging.handlers, multiprocessing, queue
        fork = multiprocessing.get_context("fork")
        records = fork.Queue() if {across_processes} else queue.SimpleQueue()
        logging.root.addHandler(logging.handlers.QueueHandler(records))
        printer = logging.StreamHandler()
        printer.addFilter(lambda record: print(sorted(vars(record))) is None)
        listener = logging.handlers.QueueListener(records, printer)
        def work():
            with sandbox.tool_call("work"):
                logging.error("failed", exc_info=KeyError("k"))
        if {across_processes}:
            child = fork.Process(target=work)
            child.start()
            child.join()
        else:
            work()
        listener.start()
        listener.stop()
        """
    )
    assert result.stderr == b"failed\nKeyError: 'k'\n"
    (record,) = logged()
    assert (record.body, record.attributes["exception.type"]) == ("failed", "KeyError")
    assert record.span_id == box.call("work").span_id
    assert box.text("stderr") == []


def test_switched_off_records_are_lines_and_logging_is_not_patched(box, logged, unchanged):
    unchanged(
        """
        assert not hasattr(logging.Logger.callHandlers, "__wrapped__")
        logging.error("plain")
        """,
        {"OTEL_SANDBOX_LOGGING": "off"},
    )
    assert (logged(), box.text()) == ([], ["ERROR:root:plain"])


def test_uninstall_takes_the_patches_off(box, logged):
    result = box.worker(
        """
        import logging, logging.handlers as more
        kinds = logging.Logger, logging.Handler, more.QueueHandler, more.QueueListener
        before = [dict(vars(kind)) for kind in kinds]
        sandbox.install()
        logging.warning("captured")
        print("a line")
        sandbox.uninstall()
        assert before == [dict(vars(kind)) for kind in kinds] and not vars(sys.stderr.buffer)
        logging.warning("not captured")
        """,
        install=False,
    )
    assert result.stderr == b"WARNING:root:captured\nWARNING:root:not captured\n"
    assert bodies(logged()) == ["captured"]
