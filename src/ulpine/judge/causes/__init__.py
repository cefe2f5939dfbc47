"""Why a result is wrong. A cause is stated only if the data confirm it."""
