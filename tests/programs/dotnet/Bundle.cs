// Packs a folder into a single file, with the SDK's own bundler.
using System;
using System.IO;
using System.Linq;
using System.Reflection;

static class Bundle
{
    // The library is loaded by its path, so that the other programs need no reference to it.
    public static void Run(string library, string folder, string host, string output)
    {
        var assembly = Assembly.LoadFrom(library);
        var type = assembly.GetType("Microsoft.NET.HostModel.Bundle.Bundler");
        var constructor = type.GetConstructors()[0];
        var arguments = constructor.GetParameters().Select(parameter => parameter.Name switch
        {
            "hostName" => host,
            "outputDir" => output,
            "appAssemblyName" => "Chain",
            _ => Type.Missing,
        });
        var bundler = constructor.Invoke(arguments.ToArray());
        var spec = assembly.GetType("Microsoft.NET.HostModel.Bundle.FileSpec");
        var paths = Directory.GetFiles(folder);
        var files = Array.CreateInstance(spec, paths.Length);
        for (int i = 0; i < paths.Length; i++)
            files.SetValue(Activator.CreateInstance(spec, paths[i], Path.GetFileName(paths[i])), i);
        type.GetMethod("GenerateBundle").Invoke(bundler, new object[] { files });
    }
}
