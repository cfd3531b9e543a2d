-- TimescaleDB's functions, from their documented meaning, for a PostgreSQL without the extension.

-- Buckets of months count from 1 January 2000, and all others from Monday the 3rd.
CREATE FUNCTION time_bucket(width interval, ts timestamp) RETURNS timestamp
LANGUAGE sql IMMUTABLE STRICT AS $$
    SELECT CASE
        WHEN months = 0 THEN date_bin(width, ts, timestamp '2000-01-03')
        ELSE timestamp '2000-01-01' + interval '1 month' * (floor(elapsed / months) * months)
    END
    FROM (SELECT extract(year FROM width) * 12 + extract(month FROM width) AS months,
                 (extract(year FROM ts) - 2000) * 12 + extract(month FROM ts) - 1 AS elapsed) AS it
$$;

CREATE FUNCTION time_bucket(width interval, ts timestamptz, zone text) RETURNS timestamptz
LANGUAGE sql IMMUTABLE STRICT
RETURN time_bucket(width, ts AT TIME ZONE zone) AT TIME ZONE zone;

-- The session's time zone plays no part.
CREATE FUNCTION time_bucket(width interval, ts timestamptz) RETURNS timestamptz
LANGUAGE sql IMMUTABLE STRICT
RETURN time_bucket(width, ts, 'UTC');

CREATE FUNCTION time_bucket(width interval, ts timestamptz, origin timestamptz) RETURNS timestamptz
LANGUAGE sql IMMUTABLE STRICT
RETURN date_bin(width, ts, origin);

-- first(value, time) and last(value, time) give the value of the earliest or the latest row, even if
-- it is null. The state is that row's time and value, as text.
CREATE FUNCTION keep_first(state text[], value anyelement, ts timestamptz) RETURNS text[]
LANGUAGE sql STABLE AS $$
    SELECT CASE WHEN ts < coalesce(state[1]::timestamptz, 'infinity')
        THEN ARRAY[ts::text, value::text] ELSE state END
$$;

CREATE FUNCTION keep_last(state text[], value anyelement, ts timestamptz) RETURNS text[]
LANGUAGE sql STABLE AS $$
    SELECT CASE WHEN ts > coalesce(state[1]::timestamptz, '-infinity')
        THEN ARRAY[ts::text, value::text] ELSE state END
$$;

CREATE FUNCTION kept_value(state text[], value anyelement, ts timestamptz) RETURNS anyelement
LANGUAGE plpgsql STABLE AS $$ BEGIN RETURN state[2]; END $$;

CREATE AGGREGATE first(anyelement, timestamptz)
    (sfunc = keep_first, stype = text[], finalfunc = kept_value, finalfunc_extra);

CREATE AGGREGATE last(anyelement, timestamptz)
    (sfunc = keep_last, stype = text[], finalfunc = kept_value, finalfunc_extra);
