%% erl -run chain main CASE...: runs each case in its own process, on stacks known by construction.
%% A function named a_b is called only by a, and no call is a tail call unless it is a loop.
-module(chain).
-export([main/1, run/1]).
-export([native_spin/0, native_dirty_spin/0, native_nap/0, native_dirty_nap/0, native_allocate/0]).

main(Cases) ->
    ok = erlang:load_nif("./chain", 0),
    io:format("ready~n"),
    [spawn(?MODULE, run, [list_to_atom(Case)]) || Case <- Cases].

run(Case) ->
    case Case of
        calls -> calls(100);
        garbage -> garbage(3000);
        builtins -> builtins(1 bsl 200);
        throws -> throws(50);
        deep -> deep(3000);
        nif -> nif();
        dirty -> dirty();
        nap -> nap();
        dirty_nap -> dirty_nap();
        allocate -> allocate();
        reload -> reload(a), reload(b)
    end,
    run(Case).

%% Frames of different sizes leave old return addresses in each other's variables.
calls(0) -> 0;
calls(N) -> A = calls_small(N), B = calls_large(N, A, N + 1, N + 2), calls(N - 1 + (A + B) * 0).
calls_small(N) -> calls_small_inner(N) + 1.
calls_small_inner(N) -> calls_small_inner_leaf(N) + 1.
calls_small_inner_leaf(N) -> N bxor 5.
calls_large(A, B, C, D) ->
    E = A * B rem 7 + C * D rem 11,
    F = E * B rem 13 + A * D rem 17,
    calls_large_leaf(F) + A + B + C + D + E + F.
calls_large_leaf(N) -> N bxor 3.

garbage(N) -> length(garbage_build(N)) + 1.
garbage_build(N) -> [N | garbage_build_loop(N, [])].
garbage_build_loop(0, List) -> List;
garbage_build_loop(N, List) -> garbage_build_loop(N - 1, [{N, N, N, N} | List]).

builtins(N) -> builtins_multiply(N) + builtins_hash(N) + builtins_map(N rem 5).
builtins_multiply(N) -> N * N rem (N - 1).
builtins_hash(N) -> erlang:phash2(binary:copy(<<N:64>>, 2)) + 1.
builtins_map(N) -> map_size(maps:put(N, N, #{a => N, N + 1 => b})) + 1.

throws(0) -> 0;
throws(N) -> throws(N - try throws_middle(N) catch throw:_ -> 1 end).
throws_middle(N) -> throws_middle_inner(N) + 1.
throws_middle_inner(N) when N > 0 -> throw(N);
throws_middle_inner(N) -> N.

deep(0) -> deep_loop(1000000) + 1;
deep(N) -> deep(N - 1) + 1.
deep_loop(0) -> 0;
deep_loop(N) -> deep_loop(N - 1).

nif() -> nif_caller() + 1.
nif_caller() -> ?MODULE:native_spin() + 1.
dirty() -> dirty_caller() + 1.
dirty_caller() -> ?MODULE:native_dirty_spin() + 1.
nap() -> ?MODULE:native_nap() + 1.
dirty_nap() -> ?MODULE:native_dirty_nap() + 1.
allocate() -> ?MODULE:native_allocate() + 1.

%% Loads code of the same size under another name, which usually gets the same address.
reload(Letter) ->
    {ok, Code} = file:read_file(atom_to_list(Letter) ++ ".beam"),
    code:purge(plugin), code:delete(plugin), code:purge(plugin),
    {module, plugin} = code:load_binary(plugin, "", Code),
    case Letter of a -> reload_a(); b -> reload_b() end,
    ok.
reload_a() -> plugin:a(200000000) + 1.
reload_b() -> plugin:b(200000000) + 1.

native_spin() -> erlang:nif_error(missing).
native_dirty_spin() -> erlang:nif_error(missing).
native_nap() -> erlang:nif_error(missing).
native_dirty_nap() -> erlang:nif_error(missing).
native_allocate() -> erlang:nif_error(missing).
