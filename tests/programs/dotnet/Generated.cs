// Code that is made while the program runs. A method whose name starts with `Even` or `Odd` calls
// the method of that name in `Marks`, so a stack shows whether it was given another's name.
using System;
using System.IO;
using System.Reflection;
using System.Reflection.Emit;
using System.Runtime.CompilerServices;
using System.Runtime.Loader;
using static Known.Native;

public static class Marks
{
    [MethodImpl(MethodImplOptions.NoInlining)] public static long Even(long n) => native_spin(n) + 1;
    [MethodImpl(MethodImplOptions.NoInlining)] public static long Odd(long n) => native_spin(n) + 2;
}

// These two are also run from collectible copies of this assembly.
public static class EvenPlugin { public static long Run(Func<long, long> mark, long n) => mark(n) + 1; }
public static class OddPlugin { public static long Run(Func<long, long> mark, long n) => mark(n) + 1; }

static class Generated
{
    static void Emit(ILGenerator il, string mark)
    {
        il.Emit(OpCodes.Ldarg_0);
        il.Emit(OpCodes.Call, typeof(Marks).GetMethod(mark));
        il.Emit(OpCodes.Neg);
        il.Emit(OpCodes.Ret);
    }

    static Func<long, long> Dynamic(string name, string mark)
    {
        var method = new DynamicMethod(name, typeof(long), new[] { typeof(long) });
        Emit(method.GetILGenerator(), mark);
        return method.CreateDelegate<Func<long, long>>();
    }

    static Func<long, long> Emitted(string mark)
    {
        var assembly = AssemblyBuilder.DefineDynamicAssembly(new("Emitted"), AssemblyBuilderAccess.Run);
        var type = assembly.DefineDynamicModule("Emitted").DefineType(mark + "Emitted");
        var flags = MethodAttributes.Public | MethodAttributes.Static;
        Emit(type.DefineMethod("Run", flags, typeof(long), new[] { typeof(long) }).GetILGenerator(), mark);
        return type.CreateType().GetMethod("Run").CreateDelegate<Func<long, long>>();
    }

    static Func<long, long> Plugin(string mark)
    {
        var context = new AssemblyLoadContext(null, isCollectible: true);
        using var file = File.OpenRead(typeof(Marks).Assembly.Location);
        var method = context.LoadFromStream(file).GetType(mark + "Plugin").GetMethod("Run");
        var run = method.CreateDelegate<Func<Func<long, long>, long, long>>();
        Func<long, long> target = mark == "Even" ? Marks.Even : Marks.Odd;
        context.Unload();
        return n => run(target, n) + 1;
    }

    [MethodImpl(MethodImplOptions.NoInlining)]
    static void RunOne(string kind, long round, long milliseconds)
    {
        var mark = round % 2 == 0 ? "Even" : "Odd";
        var method = kind switch
        {
            "numbered" => Dynamic(mark + round, mark),
            "alternating" => Dynamic(mark, mark),
            "emitted" => Emitted(mark),
            _ => Plugin(mark),
        };
        for (long end = native_cpu_ms() + milliseconds; native_cpu_ms() < end;) method(200_000);
    }

    // Each method is freed before the next is made, which then takes its address.
    public static void Run(string kind, long lifetime, long milliseconds)
    {
        Console.WriteLine("ready");
        for (long round = 0, end = native_cpu_ms() + milliseconds; native_cpu_ms() < end; round++)
        {
            RunOne(kind, round, lifetime);
            for (int i = 0; i < 4; i++) { GC.Collect(); GC.WaitForPendingFinalizers(); }
        }
    }
}
