"""The simulated engine's command line."""

import argparse

NAME = "simulated"

QUIRKS = {
    "no-ids": "refuses prompts of token ids (400)",
    "chat-only": "has no /v1/completions (404)",
    "no-usage": "never sends usage",
    "usage-on-finish": "sends usage on the finishing event",
    "separate-finish": "sends the finish reason in an event of its own",
    "rejects-ignore-eos": "refuses ignore_eos (422)",
    "disobeys-ignore-eos": "accepts ignore_eos, yet stops after --eos-after tokens (default: half of max_tokens)",
    "fails-on-ignore-eos": "sends an error event when ignore_eos is set",
    "no-cache-report": "leaves cached_tokens out of the usage",
    "no-cache-reset": "has no route that resets the prefix cache",
    "no-done": "sends no [DONE]",
    "stays-open": "never ends the body after its last event",
    "pings": "sends comment lines while the first token is awaited",
    "reasoning": "chat: the first half of the tokens is reasoning_content",
    "tool-calls": "chat: the tokens are a tool call's arguments",
    "crlf": "ends lines with CR LF",
    "split": "writes each event in pieces of 7 bytes",
    "one-write": "writes all events at once, when the last is due",
    "closes": "closes the connection after each reply without saying so",
}

FAULTS = {
    "error-event": "an error object inside the 200 after two tokens, then [DONE]",
    "bare-error": "bare text as the body of a 200",
    "empty": "a normal ending without any token",
    "short": "10 tokens at most, and a normal ending",
    "abort": "two tokens, then the finish reason abort",
    "cut": "two tokens, then the connection closes",
    "drop": "reads the request and closes the connection",
    "silence": "two tokens, then nothing",
    "endless-pings": "two tokens, then only comment lines",
    "slow": "ten times the time to the first token",
    "http-429": "status 429",
    "http-500": "status 500",
    "redirect": "status 307, to the same route",
}

ROUTES = {
    "POST /v1/completions": "token ids or text; streamed or not",
    "POST /v1/chat/completions": "messages",
    "POST /v1/responses, /v1/messages": "always streamed; of the faults, only statuses and lengths apply",
    "POST /v1/embeddings, /v1/rerank": "take --ttft-ms, and --itl-ms for each further text; --reply seeds them",
    "GET /health, /v1/models, /version": f'the owner and the engine are named "{NAME}"',
    "GET /metrics": "sim:num_requests_running, sim:num_requests_waiting, sim:kv_cache_usage_perc, ...",
    "POST /reset_prefix_cache": "also /flush_cache",
    "GET /truth": "returns and forgets the true times of the generations that have ended, and the peak of open ones",
}


def parse(arguments: list[str] | None = None) -> argparse.Namespace:
    tables = {"quirks": QUIRKS, "faults": FAULTS, "routes": ROUTES}
    parser = argparse.ArgumentParser(
        prog="python -P -m engines.sim",
        description="An OpenAI-style server with known timing and scripted faults. It runs no model.\n"
        "Once it listens, it prints its URL as the last word of a line.",
        epilog="\n\n".join(
            f"{title}:\n" + "\n".join(f"  {name:<21} {meaning}" for name, meaning in table.items())
            for title, table in tables.items()
        ),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument_group("server").add_argument
    add("--port", type=int, required=True, help="0 takes a free one")
    add("--host", default="127.0.0.1")
    add("--model", default=NAME, help="the served name; requests may name any")
    add("--adapter", action="append", default=[], metavar="NAME", help="a further name to list; repeatable")
    add("--version", default=NAME, help="what /version reports")
    add("--api-key-env", metavar="NAME", help="routes under /v1 need this variable's key; the 401 echoes a wrong one")
    add("--tls", metavar="PEM", help="serve HTTPS with this file's key and certificate chain")
    add("--log", metavar="FILE", help="append a line of JSON with the path and body of each generation request")
    add("--until-eof", action="store_true", help="when standard input closes, print the true times as JSON and exit")
    add("--share-port", action="store_true", help="let several of these servers listen on one port")

    add = parser.add_argument_group("timing and capacity").add_argument
    add("--ttft-ms", type=float, default=20, help="from getting a slot to the first event (default 20)")
    add("--itl-ms", type=float, default=5, help="between events (default 5)")
    add("--tokens-per-event", type=int, default=1, metavar="N")
    add("--slots", type=int, metavar="N", help="requests served at once; the rest wait in order (default: no limit)")
    add("--gather", type=int, default=0, metavar="N", help="hold the first replies until N requests are open")
    add("--prefix-cache", action="store_true", help="remember prompts in blocks of 16 tokens, and report hits")
    add("--cached-ttft-ms", type=float, help="for a prompt that is all cached (default: a tenth of --ttft-ms)")

    add = parser.add_argument_group("tokens").add_argument
    add("--tokenizer", metavar="PATH", help="a tokenizer.json or its folder; without one a word is a token")
    add("--bos-tokens", type=int, default=0, metavar="N", help="added to the count of a text prompt")
    add("--template-tokens", type=int, default=8, metavar="N", help="added to the count of a chat (default 8)")
    add("--image-tokens", type=int, default=64, metavar="N", help="added for each image (default 64)")
    add("--context", type=int, default=131072, metavar="N", help="longer requests get a 400")
    add("--reply", default="the quick brown fox", metavar="TEXT", help="its words are the tokens, over and over")
    add("--eos-after", type=int, metavar="N", help="without ignore_eos, stop after N tokens")

    add = parser.add_argument_group("misbehaviour").add_argument
    add("--quirk", action="append", default=[], choices=QUIRKS, metavar="NAME", help="see below; repeatable")
    add("--fault", choices=FAULTS, metavar="NAME", help="see below")
    add("--fault-share", type=float, default=1, metavar="X", help="of the requests, evenly spread (default 1)")
    add("--fault-after", type=int, default=0, metavar="N", help="spare the first N requests")
    add("--retry-after", metavar="S", help="sent with the faults that are a status")
    add("--idle-close-ms", type=float, help="close a connection that has waited so long for a request")
    add("--listen-after-s", type=float, default=0, help="open the port only after so long")
    add("--unready-s", type=float, default=0, help="for so long, generation is 503 while /health is 200")
    add("--exit-after", type=int, metavar="N", help="exit when generation request N + 1 arrives")
    add("--exit-code", type=int, default=3, metavar="N", help="of that exit (default 3)")
    add("--orphan", metavar="FILE", help="start a child that ignores SIGTERM and lives 10 minutes; write its id here")

    options = parser.parse_args(arguments)
    if min(options.tokens_per_event, 1 if options.slots is None else options.slots) < 1 or not options.reply.split():
        parser.error("--tokens-per-event and --slots must be at least 1, and --reply must hold a word")
    if not (options.ttft_ms >= 0 and options.itl_ms >= 0 and 0 <= options.fault_share <= 1):
        parser.error("times cannot be negative, and --fault-share lies between 0 and 1")
    return options
