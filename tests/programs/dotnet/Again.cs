// Runs another assembly's program again and again, and prints a line after each round.
using System;
using System.Reflection;

static class Again
{
    public static void Run(string path, string[] arguments)
    {
        var main = Assembly.LoadFrom(path).EntryPoint;
        while ((int)main.Invoke(null, new object[] { arguments }) == 0) Console.WriteLine("ready");
    }
}
