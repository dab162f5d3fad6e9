def test_a_short_soak(soak):
    soak(clients=32, requests=300)
