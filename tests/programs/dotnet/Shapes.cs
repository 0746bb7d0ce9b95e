// Frames of every shape. `A_B` is called by `A` alone, and `A` by `Run`.
using System;
using System.Runtime.CompilerServices;
using static Known.Native;
using static System.Runtime.CompilerServices.MethodImplOptions;

interface IShape { long Virtual_Target(long n); }
class Square : IShape { [MethodImpl(NoInlining)] public long Virtual_Target(long n) => n * n; }
class Cube : IShape { [MethodImpl(NoInlining)] public long Virtual_Target(long n) => n * n * n; }

unsafe struct Page { public fixed long Words[2000]; }

static unsafe class Shapes
{
    const MethodImplOptions Final = NoInlining | AggressiveOptimization;
    static readonly IShape[] shapes = { new Square(), new Cube() };
    static object kept;
    static long sum;

    [MethodImpl(NoInlining)] static void Virtual() { for (int i = 0; i < 300; i++) sum += shapes[i & 1].Virtual_Target(i); }

    [MethodImpl(Final)] static long Saving_Many_Leaf(long n) => n + 1;
    [MethodImpl(Final)] static long Saving_Many(long a, long b, long c, long d) => Saving_Many_Leaf(a) * a + b * c + d;
    [MethodImpl(Final)] static void Saving() { for (int i = 0; i < 300; i++) sum += Saving_Many(i, sum, i, 3); }

    [MethodImpl(Final)] static long Large_Frame_Leaf(long* word) => *word;
    [MethodImpl(Final), SkipLocalsInit] static long Large_Frame() { Page page; return Large_Frame_Leaf(page.Words) + 1; }
    [MethodImpl(Final)] static void Large() { for (int i = 0; i < 300; i++) sum += Large_Frame(); }

    [MethodImpl(Final)] static long Growing_Frame(int n) { long* words = stackalloc long[n]; return words[n - 1]; }
    [MethodImpl(Final)] static void Growing() { for (int i = 1; i < 100; i++) sum += Growing_Frame(i); }

    [MethodImpl(Final)] static void Allocating_Store() => kept = new long[4];
    [MethodImpl(Final)] static void Allocating() { for (int i = 0; i < 100; i++) Allocating_Store(); }

    [MethodImpl(Final)] static void Catching_Thrower() => throw new InvalidOperationException();
    [MethodImpl(Final)] static long Catching_Handler(long n) => n + 1;
    [MethodImpl(Final)]
    static void Catching()
    {
        try { Catching_Thrower(); }
        catch (InvalidOperationException) { for (int i = 0; i < 10000; i++) sum += Catching_Handler(i); }
    }

    // Its loop is long, so it is replaced while it runs.
    [MethodImpl(Final)] static long Replaced_Leaf(long n) => n + 1;
    [MethodImpl(NoInlining)] static void Replaced() { for (long i = 0; i < 30_000_000; i++) sum += Replaced_Leaf(i); }

    [MethodImpl(NoInlining)]
    public static void Run(long milliseconds)
    {
        Console.WriteLine("ready");
        Console.Read();
        Replaced();
        for (long end = native_cpu_ms() + milliseconds; native_cpu_ms() < end;)
        {
            for (int i = 0; i < 20; i++) { Virtual(); Saving(); Large(); Growing(); Allocating(); }
            Catching();
        }
    }
}
