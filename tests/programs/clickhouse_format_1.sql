-- Tables as the first release writes them. Every later one must read them: never edit this.
CREATE DATABASE {db};
CREATE VIEW {db}.version AS SELECT toUInt32(1) AS version;
CREATE TABLE {db}.definitions (day Date, route UInt32, hash UInt64, body String)
ENGINE = ReplacingMergeTree() PARTITION BY day ORDER BY hash;
CREATE TABLE {db}.samples (
    day Date, route UInt32, kind String, service String, start_ns Int64, id UInt64,
    duration_ns Int64, period Int64, labels String, weight UInt64,
    stacks Array(UInt64), counts Array(UInt32), weights Array(UInt64)
) ENGINE = ReplacingMergeTree() PARTITION BY day ORDER BY (kind, service, start_ns, id);
INSERT INTO {db}.definitions VALUES
    ('2023-11-15', 0, 1, '["/bin/x","c0",["g","","g.h",8,9],["f","_f","f.c",3,12]]'),
    ('2023-11-15', 0, 2, '\x01\0\0\0\0\0\0\0');
INSERT INTO {db}.samples VALUES (
    '2023-11-15', 0, 'cpu', 'shop', 1700049600000000000, 3,
    10, 7, '\nhost=a\\nb\nservice=shop\n', 14, [2], [2], [14]
);
