def test_a_short_soak(soak, dense):
    soak(dense, clients=32, requests=300)
