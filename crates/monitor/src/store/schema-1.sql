-- Times are nanoseconds since 1970, except at_s. A recording is a stretch without a gap, and all
-- else belongs to one. So a clock that is set back makes no two rows collide.
CREATE TABLE recordings (
  id INTEGER PRIMARY KEY AUTOINCREMENT,
  started_ns INTEGER NOT NULL,
  ended_ns INTEGER NOT NULL,
  -- Before this, it has only minutes.
  seconds_from_ns INTEGER NOT NULL,
  -- The cause of the gap before it, as JSON.
  follows TEXT NOT NULL,
  is_closed INTEGER NOT NULL,
  boot_id TEXT NOT NULL,
  -- These three are JSON.
  services TEXT NOT NULL,
  host TEXT NOT NULL,
  notes TEXT NOT NULL
) STRICT;

-- Each second is in a row of its own, with step_s 1, and in that of its minute, with step_s 60.
CREATE TABLE tallies (
  step_s INTEGER NOT NULL,
  recording INTEGER NOT NULL,
  at_s INTEGER NOT NULL,
  port INTEGER NOT NULL,
  is_tcp INTEGER NOT NULL,
  recorded_ns INTEGER NOT NULL,
  probed_ns INTEGER NOT NULL,
  requests INTEGER NOT NULL,
  replies INTEGER NOT NULL,
  stalls INTEGER NOT NULL,
  stalled_ns INTEGER NOT NULL,
  -- JSON, by the kernel's reason.
  drops TEXT NOT NULL,
  -- The histograms `wait`, `reply` and `time`, in postcard's format.
  times BLOB NOT NULL,
  PRIMARY KEY (step_s, recording, at_s, port, is_tcp)
) STRICT, WITHOUT ROWID;

CREATE TABLE incidents (
  id INTEGER PRIMARY KEY,
  recording INTEGER NOT NULL,
  started_ns INTEGER NOT NULL,
  ended_ns INTEGER NOT NULL,
  port INTEGER NOT NULL,
  json TEXT NOT NULL
) STRICT;
-- It has all that is needed to choose and to remove incidents, without reading them.
CREATE INDEX incidents_by_time ON incidents (recording, ended_ns, started_ns, port);

CREATE TABLE findings (
  id INTEGER PRIMARY KEY,
  recording INTEGER NOT NULL,
  started_ns INTEGER NOT NULL,
  ended_ns INTEGER NOT NULL,
  json TEXT NOT NULL
) STRICT;
CREATE INDEX findings_by_time ON findings (recording, ended_ns, started_ns);
