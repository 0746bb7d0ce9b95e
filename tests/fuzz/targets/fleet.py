"""Fuzzes the agent's files, mostly with valid checksums, and its servers' replies."""

import io
import shutil
import zlib
from contextlib import closing, suppress

from ebpfprof.export.clickhouse import encoding
from ebpfprof.export.exporter import OUTAGES, RejectedError, Reply, RetryError, check_reply
from ebpfprof.export.spool import DamagedBatchError, read_batch_file, write_batch_file
from ebpfprof.profile.losses import Losses
from ebpfprof.store import blocks
from ebpfprof.store.archive import Archive
from ebpfprof.store.window import ProfileWindow
from ebpfprof.store.writer import Retention, StoreWriter
from fuzz.entries import command
from fuzz.mutations import mutate_bytes, mutate_records, mutate_text, number
from fuzz.targets.profiles import damaged_message, sound_profile

_VIEWS = ([], ["--labels"], ["--label", "service=web"], ["--by", "pid"], ["--tree"])


def _window(later_s=0):
    profile = sound_profile()
    profile = profile._replace(time_ns=profile.time_ns + later_s * 10**9)
    return ProfileWindow("0" * 32, "cpu", {"host": "a"}, profile)


def store(scratch):
    folder = scratch / "store"
    with closing(StoreWriter(str(folder), Retention(10**9, 10**9))) as writer:
        writer.submit(_window())
        writer.submit(_window(10))
    [path] = folder.glob("cpu/*.pb.gz")
    sound = list(blocks.read_blocks(io.BytesIO(path.read_bytes())))

    def damaged(dice, block):
        part = dice.choice(block._fields)
        if part == "times":
            field, value = dice.choice(block.times._fields), (number(dice) + 2**63) % 2**64 - 2**63
            wild = {field: Losses(samples=value) if field == "losses" else value}
            return block._replace(times=block.times._replace(**wild))
        damage = dice.choice((mutate_bytes, damaged_message, damaged_message))
        return block._replace(**{part: damage(dice, getattr(block, part))})

    def attempt(dice):
        found = [damaged(dice, block) if dice.random() < 0.7 else block for block in sound]
        content = b"".join(blocks.pack_block(block, None) for block in mutate_records(dice, found))
        path.write_bytes(mutate_bytes(dice, content) if dice.random() < 0.1 else content)
        shutil.rmtree(folder / "rollups", ignore_errors=True)
        if dice.random() < 0.3:
            Archive(str(folder)).roll_up_one()
        since = dice.choice(["2001-01-01"] * 9 + ["2002-01-01"])
        options = ("--since", since, "--until", "2003-01-01", *dice.choice(_VIEWS))
        return command("query", "--store", folder, *options, "-o", scratch / "out.pb.gz")

    return attempt


def replies(scratch):
    sound = (b"120", b"Wed, 21 Oct 2015 07:28:00 GMT", b"Sunday, 06-Nov-94 08:49:37 +0100")

    def attempt(dice):
        texts = [mutate_text(dice, text).decode("latin-1") for text in dice.choices(sound, k=2)]
        headers = dict(zip(("Retry-After", "Date"), texts, strict=True))
        try:
            check_reply(
                Reply(dice.choice((200, 302, 429, 503)), headers, dice.randbytes(9)), OUTAGES
            )
        except (RetryError, RejectedError) as refusal:
            return refusal

    return attempt


def spool(scratch):
    """Of all destinations, only ClickHouse's batches are opened again."""
    sound, path = encoding.pack_window(_window()), scratch / "batch"
    head = sound[:12]  # the uncompressed header
    rows = zlib.decompress(sound[len(head) :])

    def attempt(dice):
        content = dice.choice(
            (mutate_bytes(dice, sound), head + zlib.compress(mutate_bytes(dice, rows)))
        )
        write_batch_file(str(path), content)
        if dice.random() < 0.3:
            path.write_bytes(mutate_bytes(dice, path.read_bytes()))
        with suppress(DamagedBatchError, RejectedError):
            return encoding.unpack_window(read_batch_file(str(path)))

    return attempt
