"""Address spaces, the process table, and the sharing of images."""

from hypothesis import given, strategies

from ebpfprof.events import Executed, Exited, Forked
from ebpfprof.process.images import Images
from ebpfprof.process.space import AddressSpace
from ebpfprof.process.table import ProcessLifetimes, ProcessTable

from support.synthetic import FilesByPath, mapped


@given(strategies.lists(strategies.tuples(strategies.integers(0, 40), strategies.integers(1, 20))))
def test_each_address_belongs_to_the_last_mapping_made_over_it(spans):
    space, truth = AddressSpace(1, Images(FilesByPath())), {}
    for number, (start, size) in enumerate(spans):
        space.add(mapped(start, start + size, f"file{number}", offset=100))
        truth |= {start + n: (f"file{number}", 100 + n) for n in range(size)}
    found = {a: (m.origin.path, a + m.to_offset) for a in range(-1, 62) if (m := space.find(a))}
    assert found == truth


def table_after(*events):
    table = ProcessTable(Images(FilesByPath()))
    for event in (Executed(0, 1), mapped(10, 20, "program"), *events):
        table.apply(event)
    return table


def path_at(table, pid, address):
    mapping = table.space_of(pid).find(address)
    return mapping and mapping.origin.path


def test_parent_and_child_have_separate_mappings_after_a_fork():
    table = table_after(
        Forked(0, 2, 2, 1), mapped(10, 15, "child's", pid=2), mapped(30, 40, "late")
    )
    assert [path_at(table, 1, a) for a in (10, 15, 30)] == ["program", "program", "late"]
    assert [path_at(table, 2, a) for a in (10, 15, 30)] == ["child's", "program", None]


def test_a_process_lives_as_long_as_its_last_thread():
    events = [Forked(0, 1, 5, 1), Exited(0, 1, 1)]
    assert path_at(table_after(*events), 1, 10) == "program"
    assert len(table_after(*events, Exited(0, 1, 5))) == 0


def test_exec_by_another_thread_than_the_main_one():
    events = [Forked(0, 1, 5, 1), Exited(0, 1, 1), Executed(0, 1), mapped(30, 40, "next")]
    assert [path_at(table_after(*events), 1, a) for a in (10, 30)] == [None, "next"]
    assert len(table_after(*events, Exited(0, 1, 1))) == 0


def test_a_run_ends_at_exec_at_the_last_exit_and_when_its_pid_is_reused():
    events = [Executed(0, 1), Forked(0, 1, 5, 1), Exited(0, 1, 1), Exited(0, 1, 5)]
    events += [Exited(0, 1, 5), Forked(0, 1, 1, 9)]
    ends = list(map(ProcessLifetimes().ends_a_run, events))
    assert ends == [True, False, False, True, False, True]


def test_a_file_is_opened_once_until_it_is_rewritten(tmp_path):
    images, path = Images(FilesByPath()), tmp_path / "file"
    path.write_text("one")
    first = images.image_for(mapped(0, 10, path), 1)
    assert images.image_for(mapped(50, 60, path), 2) is first
    path.write_text("another")
    assert images.image_for(mapped(0, 10, path), 3) is not first
    images.close()


def test_copies_at_one_path_share_an_image(tmp_path):
    def image_of(content):
        (tmp_path / "new").write_text(content)
        (tmp_path / "new").replace(tmp_path / "file")
        return images.image_for(mapped(0, 10, tmp_path / "file"), 1)

    images = Images(FilesByPath())
    assert image_of("one") is image_of("one") is not image_of("two")
    images.close()


def test_an_address_space_reopens_a_retired_image(tmp_path):
    (tmp_path / "file").write_text("content")
    images = Images(FilesByPath())
    space = AddressSpace(1, images)
    space.add(mapped(0, 10, tmp_path / "file"))
    first = space.image_of(space.find(0))
    images.retire([first])
    assert len(images) == 0
    assert space.image_of(space.find(0)) is not first
    images.close()
