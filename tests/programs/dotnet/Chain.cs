// Chain ACTION AMOUNT MILLISECONDS: a known chain, through native code and back.
using System;
using System.Runtime.CompilerServices;
using System.Runtime.InteropServices;
using System.Threading;

namespace Known;

unsafe static class Native
{
    [DllImport("native")] public static extern long native_cpu_ms();
    [DllImport("native")] public static extern long native_spin(long count);
    [DllImport("native")] public static extern long native_nap(long microseconds);
    [DllImport("native")] public static extern long native_allocate(long size);
    [DllImport("native")] public static extern long native_call(delegate* unmanaged<long, long> callback, long count);
}

static class Box<T>
{
    [MethodImpl(MethodImplOptions.NoInlining | MethodImplOptions.AggressiveOptimization)]
    public static long Pass(long amount) => Chain.Middle(amount) + 1;
}

unsafe static class Chain
{
    const MethodImplOptions Optimized = MethodImplOptions.NoInlining | MethodImplOptions.AggressiveOptimization;
    static string action;

    [MethodImpl(Optimized)]
    static long Leaf(long a) => a * a / (a % 7 + 1);

    [MethodImpl(Optimized)]
    static long Frameless(long a) => Leaf(a) + 1;

    [MethodImpl(Optimized)]
    static long Compute(long count)
    {
        long sum = 0;
        while (count-- > 0) sum += Frameless(count);
        return sum;
    }

    [UnmanagedCallersOnly]
    static long Inner(long amount) => 1 + action switch
    {
        "spin" => Native.native_spin(amount),
        "nap" => Native.native_nap(amount),
        "allocate" => Native.native_allocate(amount),
        _ => Compute(amount),
    };

    [MethodImpl(Optimized)]
    public static long Middle(long amount) => Native.native_call(&Inner, amount) + 1;

    static void Collect()
    {
        for (; ; Thread.Sleep(10)) GC.Collect();
    }

    static void Main(string[] arguments)
    {
        action = arguments[0];
        if (action == "again")
        {
            Again.Run(arguments[1], arguments[2..]);
            return;
        }
        if (action == "bundle")
        {
            Bundle.Run(arguments[1], arguments[2], arguments[3], arguments[4]);
            return;
        }
        if (action == "shapes")
        {
            Shapes.Run(long.Parse(arguments[2]));
            return;
        }
        if (action is "numbered" or "alternating" or "emitted" or "plugin")
        {
            Generated.Run(action, long.Parse(arguments[1]), long.Parse(arguments[2]));
            return;
        }
        if (action == "collect") new Thread(Collect) { IsBackground = true }.Start();
        var end = Native.native_cpu_ms() + long.Parse(arguments[2]);
        Console.WriteLine("ready");
        // ForEach is precompiled.
        do Array.ForEach(new[] { arguments[1] }, Outer);
        while (Native.native_cpu_ms() < end);
    }

    [MethodImpl(Optimized)]
    static void Outer(string amount) => GC.KeepAlive(Box<int>.Pass(long.Parse(amount)));
}
