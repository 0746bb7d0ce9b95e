// Service: an HTTP service on loopback, which prints its address.
// Service ADDRESS: a client that keeps it busy, and prints a line for each thousand requests.
using System;
using System.Collections.Generic;
using System.Linq;
using System.Net.Http;
using System.Net.Http.Json;
using System.Text.RegularExpressions;
using System.Threading;
using System.Threading.Tasks;
using Microsoft.AspNetCore.Builder;
using Microsoft.Extensions.Logging;

record Item(string Name, decimal Price, int Count);
record Order(int Id, List<Item> Items);

static class Service
{
    static readonly Regex Kind = new(@"^(\w+)-\d+$", RegexOptions.Compiled);

    static object Total(Order order) => order.Items
        .GroupBy(item => Kind.Match(item.Name).Groups[1].Value)
        .Select(group => new { group.Key, Sum = group.Sum(item => item.Price * item.Count) })
        .OrderBy(row => row.Sum)
        .ToList();

    static async Task Serve()
    {
        var builder = WebApplication.CreateSlimBuilder();
        builder.Logging.ClearProviders();
        var app = builder.Build();
        app.Urls.Add("http://127.0.0.1:0");
        app.MapPost("/orders", Total);
        await app.StartAsync();
        Console.WriteLine(app.Urls.First());
        await Task.Delay(Timeout.Infinite);
    }

    static Task Load(string address)
    {
        var client = new HttpClient(new SocketsHttpHandler { UseProxy = false });
        var order = new Order(1, Enumerable.Range(0, 40).Select(n => new Item($"kind{n % 7}-{n}", n, n)).ToList());
        long requests = 0;
        return Task.WhenAll(Enumerable.Range(0, 4).Select(async _ =>
        {
            while (true)
            {
                using var reply = await client.PostAsJsonAsync(address + "/orders", order);
                reply.EnsureSuccessStatusCode();
                if (Interlocked.Increment(ref requests) % 1000 == 0) Console.WriteLine("1000");
            }
        }));
    }

    static Task Main(string[] arguments) => arguments.Length == 0 ? Serve() : Load(arguments[0]);
}
